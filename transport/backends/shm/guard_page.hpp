#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cerrno>

#include <towline/common/error.hpp>
#include <towline/storage/memory/allocation.hpp>

namespace towline::shm {

/// A page of the initiator's that the target reads first in each system call that fetches a write.
/// The kernel stops at the first fault, and a process cannot be frozen inside the call. So once the
/// page is protected, no fetch can start, however long ago the target decided on it. The
/// initiator's `PeerProcess` owns it, and any thread may use it.
class GuardPage {
 public:
  GuardPage() : page_(::mmap(nullptr, page_size(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (page_ == MAP_FAILED) throw_errno(errno, "cannot map a page");
  }
  GuardPage(const GuardPage&) = delete;
  GuardPage& operator=(const GuardPage&) = delete;
  ~GuardPage() {
    // A protected page stays mapped, or a later mapping could make its address readable again.
    if (!is_protected_) ::munmap(page_, page_size());
  }

  uint64_t address() const { return reinterpret_cast<uintptr_t>(page_); }
  /// Makes the address unreadable for as long as the process lasts. It takes no memory.
  void protect() {
    is_protected_ = true;
    ::mprotect(page_, page_size(), PROT_NONE);
  }

 private:
  void* page_;
  std::atomic<bool> is_protected_ = false;
};

}  // namespace towline::shm
