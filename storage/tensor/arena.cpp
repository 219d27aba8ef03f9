#include <c10/core/InferenceMode.h>

#include <towline/common/error.hpp>
#include <towline/storage/layout/packing.hpp>
#include <towline/storage/tensor/arena.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/residency.hpp>

namespace towline {

NamedTensors resolved(NamedTensors tensors) {
  for (auto& [name, tensor] : tensors) {
    if (is_lazy(tensor)) tensor = tensor.detach().resolve_conj().resolve_neg();
  }
  return tensors;
}

Arena Arena::pack(const NamedTensors& tensors, std::optional<Location> location) {
  const TensorSet borrowed = borrow(resolved(tensors));
  return Arena(borrowed.packed(location ? *location : Location::on(device_of(tensors))));
}

Arena Arena::adopt(const NamedTensors& tensors, std::optional<Location> location) {
  Arena arena = pack(tensors, location);
  Residency(tensors, "").attach(arena);
  return arena;
}

Arena Arena::empty(const std::vector<Spec>& specs, Location location) {
  std::vector<Layout::Entry> entries;
  for (const Spec& spec : specs) {
    attempt(
        [&] { entries.push_back({spec.name, View::contiguous(to_dtype(spec.dtype), spec.shape)}); })
        .within(text("tensor ", quote(spec.name)))
        .check();
  }
  return Arena(TensorSet::allocate(pack_separately(std::move(entries)), location));
}

Arena::Arena(TensorSet tensors) : set_(std::move(tensors)) {
  // Ordinary tensors even under inference mode, since an arena usually outlives that scope.
  const c10::InferenceMode ordinary(false);
  const auto key = set_.memory().on_device() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  StorageMaker maker(set_);
  for (const auto& [name, view] : set_.layout().entries()) {
    Placement placement = maker.place(view);
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
        std::move(placement.storage), c10::DispatchKeySet(key),
        c10::scalarTypeToTypeMeta(to_scalar_type(view.dtype)));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(placement.shape, placement.strides,
                                                        placement.storage_offset);
    views_.emplace_back(name, std::move(tensor));
  }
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
