#pragma once

#include <cstdint>
#include <functional>

namespace towline::test {

/// How many times any thread of this process asks the heap for memory while `body` runs.
/// It leaves out UCX, which rebuilds a table of its own now and then. Not under a sanitizer.
uint64_t heap_calls_during(const std::function<void()>& body);

}  // namespace towline::test
