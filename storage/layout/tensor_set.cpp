#include <towline/common/error.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/storage/layout/copy_queue.hpp>
#include <towline/storage/layout/packing.hpp>
#include <towline/storage/layout/planner.hpp>
#include <towline/storage/layout/tensor_set.hpp>

namespace towline {

TensorSet::TensorSet() {
  static const auto kEmpty = std::make_shared<const Layout>();
  layout_ = kEmpty;
}

TensorSet::TensorSet(std::shared_ptr<const Layout> layout, Memory memory)
    : layout_(std::move(layout)), memory_(std::move(memory)) {
  if (layout_->nbytes() > memory_.size()) {
    throw InvalidArgumentError("the layout needs ", layout_->nbytes(), " bytes; the memory has ",
                               memory_.size());
  }
}

TensorSet TensorSet::allocate(std::shared_ptr<const Layout> layout, Location location) {
  const std::shared_ptr<Allocation> whole = Allocation::create(layout->nbytes(), location);
  // Padding matters only in memory that a peer could map.
  if (whole->file() || location.kind == Location::Kind::kDevice) {
    std::vector<Region> padding;
    for (const Layout::Extent& extent : layout->extents()) {
      const Region hole = layout->padding_before(extent);
      if (hole.size > 0) padding.push_back({whole->region().start + hole.start, hole.size});
    }
    whole->set_padding(std::move(padding));
  }
  return {std::move(layout), Memory(whole)};
}

TensorSet TensorSet::of_bytes(Memory memory) {
  const View all = View::contiguous(DType(), {static_cast<int64_t>(memory.size())});
  return {std::make_shared<const Layout>(std::vector<Layout::Entry>{{"", all}}), std::move(memory)};
}

TensorSet TensorSet::allocate(Layout layout, Location location) {
  return allocate(std::make_shared<const Layout>(std::move(layout)), location);
}

std::vector<TensorSet> TensorSet::allocate_together(
    const std::vector<std::shared_ptr<const Layout>>& layouts, Location location) {
  std::vector<Region> regions;
  uint64_t end = 0;
  for (const auto& layout : layouts) {
    regions.push_back({layout->nbytes() == 0 ? 0 : align_up(end, kAlignment), layout->nbytes()});
    end = std::max(end, regions.back().end());
  }
  const std::shared_ptr<Allocation> whole = Allocation::create(end, location);
  std::vector<TensorSet> sets;
  sets.reserve(layouts.size());
  for (size_t index = 0; index < layouts.size(); ++index) {
    const Span part{whole->data() + regions[index].start, regions[index].size, whole};
    sets.emplace_back(layouts[index], Memory(std::vector{part}));
  }
  return sets;
}

std::span<std::byte> TensorSet::bytes(std::string_view name) const {
  const Layout::Entry* entry = layout_->find(name);
  if (entry == nullptr) throw NotFoundError("there is no tensor ", quote(name));
  const Region region = entry->view.region();
  if (region.size == 0) return {};
  Memory::Locator locator(memory_);
  const std::span found = locator.at(region.start);
  if (const Device* device = memory_.spans()[locator.index()].owner->device()) {
    throw InvalidArgumentError("tensor ", quote(name), " is on ", device->name());
  }
  if (found.size() < region.size) {
    throw InvalidArgumentError("tensor ", quote(name), " lies in several spans");
  }
  return found.first(region.size);
}

TensorSet TensorSet::packed(Location location) const {
  TensorSet copy = allocate(pack_layout(*layout_), location);
  copy_to(copy);
  return copy;
}

void TensorSet::copy_to(const TensorSet& into) const {
  const Plan plan = plan_copy(*layout_, into.layout());
  await(mark_current_streams(memory_, mark_current_streams(into.memory_)));
  into.memory_.note_write();
  copy_now(plan, memory_, into.memory_);
}

}  // namespace towline
