#include <algorithm>
#include <numeric>
#include <set>

#include <towline/engine/model/block_index.hpp>
#include <towline/engine/offload/placement/partition.hpp>
#include <towline/storage/tensor/borrow.hpp>

namespace towline {
namespace {

bool is_quantised_weight(const at::Tensor& buffer) {
  if (buffer.dim() < 2 || buffer.scalar_type() == c10::kBool) return false;
  return buffer.element_size() == 1 || c10::isIntegralType(buffer.scalar_type(), false);
}

/// Returns the block of each tensor in `ModelState::all()`, or `blocks.size()` for a tensor that is
/// in no block.
std::vector<size_t> assign_blocks(const ModelState& model, const Layout& layout,
                                  const std::vector<std::string>& blocks,
                                  const std::vector<std::string>& resident) {
  const size_t none = blocks.size();
  const BlockIndex index(blocks);
  std::vector<size_t> owners;
  for (const auto& [name, tensor] : model.parameters) {
    owners.push_back(index.block_of(name).value_or(none));
  }
  for (const auto& [name, tensor] : model.buffers) {
    owners.push_back(is_quantised_weight(tensor) ? index.block_of(name).value_or(none) : none);
  }
  std::set<size_t> non_empty(owners.begin(), owners.end());
  for (const auto& [name, tensor] : model.unsaved) {
    non_empty.insert(index.block_of(name).value_or(none));
  }
  for (size_t block = 0; block < blocks.size(); ++block) {
    if (!non_empty.contains(block)) {
      throw InvalidArgumentError("the model has no parameters in ", quote(blocks[block]));
    }
  }
  for (const std::string& pattern : resident) {
    for (const size_t i : entries_named(layout, pattern)) owners[i] = none;
  }

  std::vector<size_t> assigned(owners.size(), none);
  for (const Layout::Extent& extent : layout.extents()) {
    const size_t owner = owners[extent.entries.front()];
    if (std::ranges::all_of(extent.entries, [&](size_t i) { return owners[i] == owner; })) {
      for (const size_t i : extent.entries) assigned[i] = owner;
    }
  }
  return assigned;
}

/// Returns the tensors' indices in the order of their offsets in `source`. A block that is packed
/// in this order is read in as few runs as the source allows.
std::vector<size_t> source_order(const NamedTensors& tensors, const Layout* source) {
  std::vector<size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  if (source == nullptr) return order;
  std::ranges::stable_sort(order, {}, [&](size_t index) {
    const Layout::Entry* entry = source->find(tensors[index].first);
    return entry == nullptr ? UINT64_MAX : entry->view.offset;
  });
  return order;
}

}  // namespace

void ModelPart::lay_out(const NamedTensors& like) {
  original = std::make_shared<const Layout>(describe(like));
  packed = std::make_shared<const Layout>(pack_layout(*original, adjacent));
}

Partition::Partition(const ModelState& model, const std::vector<std::string>& blocks,
                     const Layout* source, const Adjacent& adjacent,
                     const std::vector<std::string>& resident)
    : parts_(blocks.size() + 2) {
  const Layout layout = describe(model.all());
  const std::vector<size_t> owners = assign_blocks(model, layout, blocks, resident);
  const NamedTensors tensors = source != nullptr ? model.named_as_in(*source) : model.all();
  for (const size_t index : source_order(tensors, source)) {
    parts_[owners[index]].tensors.push_back(tensors[index]);
  }
  parts_.back().tensors = model.unsaved;

  const auto index_of = [&](const std::string& name) {
    return layout.find(name) - layout.entries().data();
  };
  for (std::vector<std::string>& list : find_adjacent(layout.entries(), adjacent)) {
    ModelPart& part = parts_[owners[index_of(list.front())]];
    for (std::string& name : list) name = tensors[index_of(name)].first;
    part.adjacent.push_back(std::move(list));
  }
  for (size_t block = 0; block < blocks.size(); ++block) parts_[block].path = blocks[block];
  for (ModelPart& part : parts_) part.lay_out(part.tensors);
}

NamedTensors Partition::outside_blocks() const {
  NamedTensors tensors = saved().back().tensors;
  tensors.insert(tensors.end(), parts_.back().tensors.begin(), parts_.back().tensors.end());
  return tensors;
}

}  // namespace towline
