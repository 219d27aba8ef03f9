#pragma once

#include <atomic>
#include <cstdint>

namespace towline::shm {

/// A page that an owner reads first in each system call that fetches a write. The kernel stops at
/// the first fault, and a process cannot be frozen inside the call. So once the page is shut, no
/// fetch can start, however long ago the owner decided on it. Any thread may use it.
class GuardPage {
 public:
  GuardPage();
  GuardPage(const GuardPage&) = delete;
  GuardPage& operator=(const GuardPage&) = delete;
  ~GuardPage();

  uint64_t address() const { return reinterpret_cast<uintptr_t>(page_); }
  /// Makes the address unreadable for as long as the process lasts. It takes no memory.
  void shut();

 private:
  void* page_;
  std::atomic<bool> is_shut_ = false;
};

}  // namespace towline::shm
