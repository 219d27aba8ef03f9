#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include <towline/common/background.hpp>
#include <towline/engine/pool/node/page_recycler.hpp>

namespace towline::pooling {
namespace {

/// Zeroes the bytes of a share that no contiguous tensor lies on. A publisher need not write them,
/// and replicas must not differ there.
void zero_padding(const VersionRecord& draft, Arc arc, const Layout& layout, std::byte* share) {
  std::vector<Region> tensors;
  for (const auto& [name, view] : layout.entries()) {
    if (view.is_contiguous()) tensors.push_back(view.region());
  }
  tensors = merge_regions(std::move(tensors));
  for (const uint32_t extent : extents_on(draft, arc)) {
    const Region region = extent_region(draft, extent);
    auto next = std::ranges::upper_bound(tensors, region.start, {}, &Region::end);
    for (uint64_t start = region.start; start < region.end(); ++next) {
      const bool is_last = next == tensors.end();
      const uint64_t end = is_last ? region.end() : std::clamp(next->start, start, region.end());
      std::fill_n(share + (start - region.start), end - start, std::byte{});
      if (is_last) break;
      start = next->end();
    }
    share += region.size;
  }
}

/// Takes pages back from the kernel, which sees the processor's writes and not a NIC's.
void reclaim(const Allocation& pages) {
  const uint64_t step = page_size();
  for (uint64_t offset = 0; offset < pages.size(); offset += step) pages.data()[offset] = {};
}

}  // namespace

std::shared_ptr<Allocation> PageRecycler::IdlePages::exchange(std::shared_ptr<Allocation> next) {
  const std::scoped_lock lock(mutex);
  return std::exchange(pages, std::move(next));
}

std::shared_ptr<PageRecycler::IdlePages> PageRecycler::idle_pages_for(const Key& key) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(idle_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<IdlePages> idle = idle_[key].lock();
  if (!idle) idle_[key] = idle = std::make_shared<IdlePages>();
  return idle;
}

std::shared_ptr<Allocation> PageRecycler::allocate(const VersionRecord& draft, Arc arc,
                                                   std::string_view layout) {
  const uint64_t size = share_size(draft, arc);
  const std::shared_ptr<IdlePages> idle = idle_pages_for({draft.info.name, size});
  std::shared_ptr<Allocation> pages = idle->exchange(nullptr);
  if (pages) {
    reclaim(*pages);
    zero_padding(draft, arc, Layout::parse(layout), pages->data());
  } else {
    pages = Allocation::create(size, Sharing::kPrivate);
  }
  const std::shared_ptr<const void> in_use(nullptr, [idle, pages](const void* /*nothing*/) {
    if (::madvise(pages->data(), pages->size(), MADV_FREE) == 0) idle->exchange(pages);
  });
  // Each use has its own owner, so that no registration or key outlives it.
  return std::make_shared<Allocation>(pages->data(), size, slow_to_free(in_use));
}

}  // namespace towline::pooling
