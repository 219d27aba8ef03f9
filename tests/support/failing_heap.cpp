#include "support/failing_heap.hpp"

#include <dlfcn.h>
#include <sys/prctl.h>

#include <array>
#include <atomic>
#include <memory_resource>
#include <new>
#include <string_view>
#include <utility>

// The linker sends other files' calls of `towline::recycler` to the wrapper at the end of this one.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" std::pmr::memory_resource* __real__ZN7towline8recyclerEv();

namespace towline::test {
namespace {

std::atomic<bool> armed = false;
std::atomic<bool> has_failed = false;
std::atomic<uint64_t> seen = 0;
std::atomic<uint64_t> first_fault = 0;
std::atomic<uint64_t> faults = 0;
std::atomic<const char*> only_thread = nullptr;
thread_local const std::function<void()>* next_pause = nullptr;

bool is_this_thread(const char* name) {
  std::array<char, 16> own{};
  ::prctl(PR_GET_NAME, own.data());
  return std::string_view(own.data()) == name;
}

void before_allocation() {
  if (const auto* pause = std::exchange(next_pause, nullptr)) (*pause)();
  if (!armed) return;
  if (const char* name = only_thread; name != nullptr && !is_this_thread(name)) return;
  const uint64_t number = seen++;
  if (number < first_fault || number - first_fault >= faults) return;
  has_failed = true;
  throw std::bad_alloc();
}

class FailingRecycler final : public std::pmr::memory_resource {
  void* do_allocate(size_t size, size_t alignment) override {
    before_allocation();
    return __real__ZN7towline8recyclerEv()->allocate(size, alignment);
  }
  void do_deallocate(void* block, size_t size, size_t alignment) override {
    __real__ZN7towline8recyclerEv()->deallocate(block, size, alignment);
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

}  // namespace

FailingHeap::FailingHeap(uint64_t spared, uint64_t count, const char* thread) {
  seen = 0;
  has_failed = false;
  first_fault = spared;
  faults = count;
  only_thread = thread;
  armed = true;
}

bool FailingHeap::mend() {
  armed = false;
  return has_failed;
}

void before_next_allocation(const std::function<void()>& pause) { next_pause = &pause; }

}  // namespace towline::test

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" std::pmr::memory_resource* __wrap__ZN7towline8recyclerEv() {
  static auto* const kRecycler = new towline::test::FailingRecycler;
  return kRecycler;
}

// This passes each call on to the standard library's `new`, or to a sanitizer's.
[[gnu::visibility("default")]] void* operator new(size_t size) {
  static const auto kNext = reinterpret_cast<void* (*)(size_t)>(::dlsym(RTLD_NEXT, "_Znwm"));
  towline::test::before_allocation();
  return kNext(size);
}
