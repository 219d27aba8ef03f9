#pragma once

#include <cstdint>
#include <functional>

namespace towline::test {

/// Returns how many times any thread of this process asks the heap for memory while `body` runs. It
/// leaves out UCX, which rebuilds a table of its own now and then. It does not work under a
/// sanitizer.
uint64_t heap_calls_during(const std::function<void()>& body);

}  // namespace towline::test
