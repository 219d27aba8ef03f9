#include <map>
#include <set>

#include <towline/common/process.hpp>
#include <towline/common/units.hpp>
#include <towline/engine/store/slab_allocator.hpp>
#include <towline/storage/layout/packing.hpp>

namespace towline::pooling {

/// Tracks one slab's free ranges. It allocates the best fit, and joins neighbours when they are
/// freed.
class SlabAllocator::FreeList : public std::enable_shared_from_this<FreeList> {
 public:
  explicit FreeList(std::shared_ptr<Slab> slab) : slab_(std::move(slab)) {
    add({0, slab_->memory.size()});
  }

  /// Returns the slab's size if it is wholly free, and otherwise 0.
  uint64_t idle() {
    const std::scoped_lock lock(mutex_);
    return by_size_.contains({slab_->memory.size(), 0}) ? slab_->memory.size() : 0;
  }

  /// Returns null if no free range is large enough.
  std::shared_ptr<const SlabBlock> allocate(uint64_t size) {
    const std::scoped_lock lock(mutex_);
    const auto fit = by_size_.lower_bound({size, 0});
    if (fit == by_size_.end()) return nullptr;
    const Region found = remove(by_start_.find(fit->second));
    if (found.size > size) add({found.start + size, found.size - size});
    return {new SlabBlock{slab_, {found.start, size}},
            [self = shared_from_this()](const SlabBlock* block) {
              const std::unique_ptr<const SlabBlock> owned(block);
              if (!self->process_.inherited()) self->release(owned->region);
            }};
  }

 private:
  using FreeRange = std::map<uint64_t, uint64_t>::iterator;

  void release(Region freed) {
    const std::scoped_lock lock(mutex_);
    const auto next = by_start_.lower_bound(freed.start);
    if (next != by_start_.begin() &&
        std::prev(next)->first + std::prev(next)->second == freed.start) {
      const Region before = remove(std::prev(next));
      freed = {before.start, before.size + freed.size};
    }
    if (next != by_start_.end() && next->first == freed.end()) freed.size += remove(next).size;
    add(freed);
  }

  void add(Region range) {
    by_start_.emplace(range.start, range.size);
    by_size_.emplace(range.size, range.start);
  }

  Region remove(FreeRange range) {
    const Region removed{range->first, range->second};
    by_size_.erase({removed.size, removed.start});
    by_start_.erase(range);
    return removed;
  }

  const ProcessMark process_;
  const std::shared_ptr<Slab> slab_;
  std::mutex mutex_;
  std::map<uint64_t, uint64_t> by_start_;
  std::set<std::pair<uint64_t, uint64_t>> by_size_;
};

std::shared_ptr<const SlabBlock> SlabAllocator::allocate(uint64_t size) {
  size = align_up(std::max<uint64_t>(size, 1), kAlignment);
  const std::scoped_lock one_at_a_time(allocating_);
  std::unique_lock lock(mutex_);
  for (const auto& list : lists_) {
    if (auto block = list->allocate(size)) return block;
  }
  lock.unlock();
  trim();
  const auto grown = std::make_shared<FreeList>(make_slab_(size));
  auto block = grown->allocate(size);
  lock.lock();
  lists_.push_back(grown);
  return block;
}

uint64_t SlabAllocator::idle() {
  uint64_t bytes = 0;
  const std::scoped_lock lock(mutex_);
  for (const auto& list : lists_) bytes += list->idle();
  return bytes;
}

void SlabAllocator::trim() {
  // The slabs are destroyed after the lock is released, since that may revoke their grants.
  std::vector<std::shared_ptr<FreeList>> dropped;
  const std::scoped_lock lock(mutex_);
  dropped = lists_;
  std::erase_if(lists_, [](const auto& list) { return list->idle() > 0; });
}

}  // namespace towline::pooling
