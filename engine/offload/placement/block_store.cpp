#include <towline/engine/offload/placement/block_store.hpp>
#include <towline/engine/offload/placement/budget.hpp>

namespace towline {

TensorSet BlockStore::pull(size_t block, Location location) {
  TensorSet copy = TensorSet::allocate(layouts_[block], location);
  read(block, copy.memory(), std::nullopt).finish();
  return copy;
}

HostStore::HostStore(BlockLayouts layouts, std::vector<Memory> copies,
                     std::shared_ptr<BlockStore> backing)
    : BlockStore(std::move(layouts)),
      copies_(std::move(copies)),
      plans_(copies_.size()),
      backing_(std::move(backing)) {
  for (size_t block = 0; block < copies_.size(); ++block) {
    if (copies_[block].size() != 0) plans_[block].add(Run{0, 0, copies_[block].size()});
  }
}

std::shared_ptr<HostStore> HostStore::cache(const std::shared_ptr<BlockStore>& backing,
                                            uint64_t budget, Location location) {
  std::vector<uint64_t> sizes;
  for (const auto& layout : backing->layouts()) sizes.push_back(layout ? layout->nbytes() : 0);
  const std::vector<bool> cached = choose_evenly(sizes, budget);
  std::vector<Memory> copies(sizes.size());
  for (size_t block = 0; block < sizes.size(); ++block) {
    if (cached[block]) copies[block] = backing->pull(block, location).memory();
  }
  return std::make_shared<HostStore>(backing->layouts(), std::move(copies), backing);
}

Transfer HostStore::read(size_t block, const Memory& into, std::optional<Event> after) {
  if (copies_[block].size() == 0) return backing_->read(block, into, std::move(after));
  return copier_.copy(plans_[block], copies_[block], into, after);
}

Transfer HostStore::fetch(size_t block, const Memory& into, std::optional<Event> after) {
  if (copies_[block].size() == 0) return backing_->fetch(block, into, std::move(after));
  return read(block, into, std::move(after));
}

Transfer HostStore::write(size_t block, const Memory& from, const std::optional<Event>& after,
                          std::span<const Region> parts) {
  Plan plan;
  for (const Region& part : parts) plan.add(Run{part.start, part.start, part.size});
  return copier_.copy(parts.empty() ? plans_[block] : plan, from, copies_[block], after);
}

uint64_t HostStore::host_bytes() const {
  uint64_t bytes = backing_ ? backing_->host_bytes() : 0;
  for (const Memory& copy : copies_) bytes += copy.size();
  return bytes;
}

void HostStore::close() {
  if (backing_) backing_->close();
}

}  // namespace towline
