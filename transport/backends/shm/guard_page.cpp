#include <sys/mman.h>

#include <cerrno>

#include <towline/common/error.hpp>
#include <towline/storage/memory/allocation.hpp>
#include <towline/transport/backends/shm/guard_page.hpp>

namespace towline::shm {

GuardPage::GuardPage()
    : page_(::mmap(nullptr, page_size(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
  if (page_ == MAP_FAILED) throw_errno(errno, "cannot map a page");
}

GuardPage::~GuardPage() {
  // A page that was shut stays mapped, or a later mapping could make its address readable again.
  if (!is_shut_) ::munmap(page_, page_size());
}

void GuardPage::shut() {
  is_shut_ = true;
  ::mprotect(page_, page_size(), PROT_NONE);
}

}  // namespace towline::shm
