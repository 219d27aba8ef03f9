#include <sys/mman.h>

#include <utility>

#include <towline/common/background.hpp>
#include <towline/engine/pool/node/page_recycler.hpp>

namespace towline::pooling {

std::shared_ptr<Allocation> PageRecycler::IdlePages::exchange(std::shared_ptr<Allocation> next) {
  const std::scoped_lock lock(mutex);
  return std::exchange(pages, std::move(next));
}

std::shared_ptr<PageRecycler::IdlePages> PageRecycler::idle_pages_for(uint64_t size) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(by_size_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<IdlePages> idle = by_size_[size].lock();
  if (!idle) by_size_[size] = idle = std::make_shared<IdlePages>();
  return idle;
}

std::shared_ptr<Allocation> PageRecycler::allocate(uint64_t size) {
  const std::shared_ptr<IdlePages> idle = idle_pages_for(size);
  std::shared_ptr<Allocation> pages = idle->exchange(nullptr);
  if (!pages) pages = Allocation::create(size, Sharing::kPrivate);
  const std::shared_ptr<const void> in_use(nullptr, [idle, pages](const void* /*nothing*/) {
    if (::madvise(pages->data(), pages->size(), MADV_FREE) == 0) idle->exchange(pages);
  });
  // Each use has its own owner, so that no registration or key outlives it.
  return std::make_shared<Allocation>(pages->data(), size, slow_to_free(in_use));
}

}  // namespace towline::pooling
