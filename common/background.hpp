#pragma once

#include <functional>
#include <memory>

// This header moves slow clean-up, such as unmapping or unpinning memory, off the threads that
// others wait for. Allocations, leases and the Python log sink use it, from any thread.

namespace towline {

/// Runs `task` on the process's background thread, so it may block for long. It must not throw.
/// Tasks run in order, and the thread exists only while there are any. If no thread can be started,
/// the caller runs the tasks itself.
void run_in_background(std::function<void()> task);

/// Marks the calling thread as one that others wait for, so `slow_to_free` never frees on it.
void forbid_slow_frees();

/// Returns a holder of an object that can take long to free. If the holder is dropped on a thread
/// that has called `forbid_slow_frees`, the object is freed in the background.
std::shared_ptr<const void> slow_to_free(std::shared_ptr<const void> object);

}  // namespace towline
