#pragma once

#include <functional>
#include <memory>

namespace towline {

/// Runs `task`, which may wait for long and must not throw, on a thread that nothing else needs.
/// Tasks run in order. The thread lasts only while there are any.
void run_in_background(std::function<void()> task);

/// Says that others depend on this thread's being quick.
void forbid_slow_frees();

/// Holds an object that can take long to free. Where that is forbidden, it is freed in the
/// background.
std::shared_ptr<const void> slow_to_free(std::shared_ptr<const void> object);

}  // namespace towline
