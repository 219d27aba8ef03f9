#pragma once

#include <cstdint>

namespace towline::test {

/// How many times any thread of this process has asked the heap for memory since the first call.
/// It leaves out UCX, which rebuilds a table of its own now and then. Not under a sanitizer.
uint64_t heap_calls();

}  // namespace towline::test
