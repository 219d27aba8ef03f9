#include <utility>

#include <towline/common/error.hpp>
#include <towline/engine/pool/client/part_store.hpp>

namespace towline::pooling {

void PartStore::add(const TensorSet& part, const Positions& positions) {
  const std::vector<Layout::Entry>& given = part.layout().entries();
  // Tensors that are tied are stored once.
  std::vector<const Layout::Entry*> distinct;
  std::vector<size_t> stored_as;
  std::map<uint64_t, size_t> by_offset;
  for (const Layout::Entry& entry : given) {
    if (!names_.insert(entry.name).second) {
      throw InvalidArgumentError("tensor ", quote(entry.name), " is given twice");
    }
    size_t number = by_offset.try_emplace(entry.view.offset, distinct.size()).first->second;
    if (number < distinct.size() && distinct[number]->view != entry.view) number = distinct.size();
    if (number == distinct.size()) distinct.push_back(&entry);
    stored_as.push_back(number);
  }
  const std::vector<uint64_t> offsets = store(distinct, part.memory());
  for (size_t index = 0; index < given.size(); ++index) {
    const auto& [name, view] = given[index];
    entries_.push_back({name, View::contiguous(view.dtype, view.shape, offsets[stored_as[index]])});
  }
  positions_.insert(positions.begin(), positions.end());
}

ShardManifest PartStore::take_manifest() {
  names_.clear();
  return ShardManifest::of(std::make_shared<const Layout>(std::exchange(entries_, {})),
                           std::exchange(positions_, {}));
}

std::map<uint64_t, Plan> PartStore::split_by_buffer(const Plan& plan) {
  std::map<uint64_t, Plan> plans;
  for (Run run : plan.runs()) {
    Plan& of_buffer = plans[run.source / kBufferSpacing];
    run.source %= kBufferSpacing;
    of_buffer.add(run);
  }
  return plans;
}

}  // namespace towline::pooling
