#include "support/heap_calls.hpp"

#include <dlfcn.h>

#include <atomic>
#include <cstddef>
#include <cstring>
#include <memory>

namespace {

std::atomic<bool> counts_heap_calls = false;
std::atomic<uint64_t> calls = 0;

[[maybe_unused]] void note_call(const void* caller) {
  if (!counts_heap_calls) return;
  Dl_info home{};
  if (::dladdr(caller, &home) == 0 || std::strstr(home.dli_fname, "/libuc") == nullptr) ++calls;
}

}  // namespace

uint64_t towline::test::heap_calls_during(const std::function<void()>& body) {
  // Calls are counted only while `body` runs, since finding a caller's library takes far longer
  // than the call.
  calls = 0;
  counts_heap_calls = true;
  const std::unique_ptr<std::atomic<bool>, void (*)(std::atomic<bool>*)> stop(
      &counts_heap_calls, [](std::atomic<bool>* flag) { *flag = false; });
  body();
  return calls;
}

#if !TOWLINE_SANITIZED
// These stand in for glibc's in every library of the process, and pass each call on.
// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {
void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
void* __libc_realloc(void* block, size_t size);
void* __libc_memalign(size_t alignment, size_t size);

void* malloc(size_t size) noexcept {
  note_call(__builtin_return_address(0));
  return __libc_malloc(size);
}
void* calloc(size_t count, size_t size) noexcept {
  note_call(__builtin_return_address(0));
  return __libc_calloc(count, size);
}
void* realloc(void* block, size_t size) noexcept {
  note_call(__builtin_return_address(0));
  return __libc_realloc(block, size);
}
void* aligned_alloc(size_t alignment, size_t size) noexcept {
  note_call(__builtin_return_address(0));
  return __libc_memalign(alignment, size);
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)
#endif
