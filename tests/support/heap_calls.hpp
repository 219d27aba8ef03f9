#pragma once

#include <cstdint>

namespace towline::test {

/// How many times any thread of this process has asked the heap for memory. Not under a sanitizer.
uint64_t heap_calls();

}  // namespace towline::test
