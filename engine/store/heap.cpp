#include <map>
#include <set>

#include <towline/common/process.hpp>
#include <towline/common/units.hpp>
#include <towline/engine/store/heap.hpp>
#include <towline/storage/layout/packing.hpp>

namespace towline::pooling {

/// One slab's free stretches. The best fit is taken, and neighbours are joined.
class Heap::FreeList : public std::enable_shared_from_this<FreeList> {
 public:
  explicit FreeList(std::shared_ptr<Slab> slab) : slab_(std::move(slab)) {
    add({0, slab_->memory.size()});
  }

  /// All of its bytes, or none.
  uint64_t idle() {
    const std::scoped_lock lock(mutex_);
    return by_size_.contains({slab_->memory.size(), 0}) ? slab_->memory.size() : 0;
  }

  /// Null if nothing fits.
  std::shared_ptr<const Block> take(uint64_t size) {
    const std::scoped_lock lock(mutex_);
    const auto fit = by_size_.lower_bound({size, 0});
    if (fit == by_size_.end()) return nullptr;
    const Region found = remove(by_start_.find(fit->second));
    if (found.size > size) add({found.start + size, found.size - size});
    return {new Block{slab_, {found.start, size}}, [self = shared_from_this()](const Block* block) {
              const std::unique_ptr<const Block> owned(block);
              if (!self->process_.inherited()) self->give_back(owned->region);
            }};
  }

 private:
  using Stretch = std::map<uint64_t, uint64_t>::iterator;

  void give_back(Region freed) {
    const std::scoped_lock lock(mutex_);
    if (const auto next = by_start_.find(freed.end()); next != by_start_.end()) {
      freed.size += remove(next).size;
    }
    if (const auto later = by_start_.lower_bound(freed.start); later != by_start_.begin()) {
      if (const auto last = std::prev(later); last->first + last->second == freed.start) {
        const Region before = remove(last);
        freed = {before.start, before.size + freed.size};
      }
    }
    add(freed);
  }

  void add(Region stretch) {
    by_start_.emplace(stretch.start, stretch.size);
    by_size_.emplace(stretch.size, stretch.start);
  }

  Region remove(Stretch stretch) {
    const Region removed{stretch->first, stretch->second};
    by_size_.erase({removed.size, removed.start});
    by_start_.erase(stretch);
    return removed;
  }

  const ProcessMark process_;
  const std::shared_ptr<Slab> slab_;
  std::mutex mutex_;
  std::map<uint64_t, uint64_t> by_start_;
  std::set<std::pair<uint64_t, uint64_t>> by_size_;
};

std::shared_ptr<const Heap::Block> Heap::take(uint64_t size) {
  size = align_up(std::max<uint64_t>(size, 1), kAlignment);
  const std::scoped_lock one_at_a_time(taking_);
  std::unique_lock lock(mutex_);
  for (const auto& list : lists_) {
    if (auto block = list->take(size)) return block;
  }
  lock.unlock();
  trim();
  const auto grown = std::make_shared<FreeList>(grow_(size));
  auto block = grown->take(size);
  lock.lock();
  lists_.push_back(grown);
  return block;
}

uint64_t Heap::idle() {
  uint64_t bytes = 0;
  const std::scoped_lock lock(mutex_);
  for (const auto& list : lists_) bytes += list->idle();
  return bytes;
}

void Heap::trim() {
  std::vector<std::shared_ptr<FreeList>> dropped;  // Outside the lock, since a slab may revoke.
  const std::scoped_lock lock(mutex_);
  dropped = lists_;
  std::erase_if(lists_, [](const auto& list) { return list->idle() > 0; });
}

}  // namespace towline::pooling
