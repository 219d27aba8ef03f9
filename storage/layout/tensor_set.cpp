#include <towline/common/error.hpp>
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

TensorSet TensorSet::allocate(std::shared_ptr<const Layout> layout, Sharing sharing) {
  Memory memory(Allocation::create(layout->nbytes(), sharing));
  return {std::move(layout), std::move(memory)};
}

TensorSet TensorSet::allocate(Layout layout, Sharing sharing) {
  return allocate(std::make_shared<const Layout>(std::move(layout)), sharing);
}

std::span<std::byte> TensorSet::bytes(std::string_view name) const {
  const Layout::Entry* entry = layout_->find(name);
  if (entry == nullptr) throw NotFoundError("there is no tensor ", quote(name));
  const Region region = entry->view.region();
  if (region.size == 0) return {};
  const std::span found = Memory::Locator(memory_).at(region.start);
  if (found.size() < region.size) {
    throw InvalidArgumentError("tensor ", quote(name), " lies in several spans");
  }
  return found.first(region.size);
}

TensorSet TensorSet::packed(Sharing sharing) const {
  TensorSet copy = allocate(pack_layout(*layout_), sharing);
  copy_to(copy);
  return copy;
}

void TensorSet::copy_to(const TensorSet& into) const {
  const Plan plan = plan_copy(*layout_, into.layout());
  Plan::Cursor cursor(plan);
  copy_pieces(cursor, memory_, into.memory_);
}

}  // namespace towline
