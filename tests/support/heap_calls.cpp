#include "support/heap_calls.hpp"

#include <atomic>
#include <cstddef>

namespace {

std::atomic<uint64_t> calls = 0;

}  // namespace

uint64_t towline::test::heap_calls() { return calls; }

#if !TOWLINE_SANITIZED
// These stand in for glibc's in every library of the process, and pass each call on.
// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {
void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
void* __libc_realloc(void* block, size_t size);
void* __libc_memalign(size_t alignment, size_t size);

void* malloc(size_t size) noexcept { return ++calls, __libc_malloc(size); }
void* calloc(size_t count, size_t size) noexcept { return ++calls, __libc_calloc(count, size); }
void* realloc(void* block, size_t size) noexcept { return ++calls, __libc_realloc(block, size); }
void* aligned_alloc(size_t alignment, size_t size) noexcept {
  return ++calls, __libc_memalign(alignment, size);
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)
#endif
