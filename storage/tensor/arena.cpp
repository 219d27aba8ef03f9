#include <towline/common/error.hpp>
#include <towline/storage/layout/packing.hpp>
#include <towline/storage/tensor/arena.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/placement.hpp>
#include <towline/storage/tensor/tensor_state.hpp>

namespace towline {
namespace {

struct ArenaTensors final : VersionCounts {
  Memory memory;
};

/// Returns `set` with one difference: a write to it raises the version count of each of `views`.
TensorSet counting_writes(const TensorSet& set, const NamedTensors& views) {
  const auto counts = std::make_shared<ArenaTensors>();
  counts->memory = set.memory();
  counts->reserve(views.size());
  for (const auto& [name, view] : views) counts->add(view);
  const std::span spans = set.memory().spans();
  if (spans.empty()) return set;
  return {set.shared_layout(), Memory({spans.begin(), spans.end()}, counts)};
}

}  // namespace

NamedTensors resolved(NamedTensors tensors) {
  for (auto& [name, tensor] : tensors) {
    if (is_lazy(tensor)) tensor = tensor.detach().resolve_conj().resolve_neg();
  }
  return tensors;
}

Arena Arena::pack(const NamedTensors& tensors, std::optional<Location> location,
                  const Adjacent& adjacent) {
  const TensorSet borrowed = borrow(resolved(tensors));
  const Adjacent lists = find_adjacent(borrowed.layout().entries(), adjacent);
  const TensorSet copy =
      TensorSet::allocate(pack_layout(borrowed.layout(), lists),
                          location ? *location : Location::on(device_of(tensors)));
  borrowed.copy_to(copy);
  return Arena(copy, lists);
}

Arena Arena::adopt(const NamedTensors& tensors, std::optional<Location> location,
                   const Adjacent& adjacent) {
  Arena arena = pack(tensors, location, adjacent);
  const Layout& layout = arena.set_.layout();
  rebind(tensors, layout, place(arena.set_, find_adjacent(layout.entries(), adjacent)));
  // A tensor and the arena's view of it share a version count, as a tensor and its views do.
  for (const auto& [name, tensor] : tensors) {
    const c10::VariableVersion& count = count_of(tensor);
    if (count.enabled()) arena[name].unsafeGetTensorImpl()->set_version_counter(count);
  }
  arena.set_ = counting_writes(arena.set_, arena.views_);
  return arena;
}

Arena Arena::empty(const std::vector<Spec>& specs, Location location, const Adjacent& adjacent) {
  std::vector<Layout::Entry> entries;
  for (const Spec& spec : specs) {
    attempt(
        [&] { entries.push_back({spec.name, View::contiguous(to_dtype(spec.dtype), spec.shape)}); })
        .within("tensor ", quote(spec.name))
        .check();
  }
  const Adjacent lists = find_adjacent(entries, adjacent);
  return Arena(TensorSet::allocate(pack_separately(std::move(entries), lists), location), lists);
}

Arena::Arena(TensorSet tensors, const Adjacent& lists)
    : set_(std::move(tensors)), views_(make_tensors(set_.layout(), place(set_, lists))) {
  set_ = counting_writes(set_, views_);
}

const at::Tensor& Arena::operator[](std::string_view name) const {
  const Layout::Entry* entry = set_.layout().find(name);
  if (entry == nullptr) throw NotFoundError("the arena has no tensor ", quote(name));
  return views_[entry - set_.layout().entries().data()].second;
}

std::vector<Region> Arena::regions() const {
  std::vector<Region> regions;
  for (const Span& span : set_.memory().spans()) regions.push_back(span.region());
  return regions;
}

}  // namespace towline
