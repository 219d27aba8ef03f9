#include <unordered_map>
#include <unordered_set>
#include <utility>

#include <towline/common/error.hpp>
#include <towline/storage/tensor/residency.hpp>

namespace towline {
namespace {

uint32_t version_of(const at::Tensor& tensor) {
  const auto& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

const View& find_match(const Layout& layout, const std::string& name, const at::Tensor& tensor) {
  const Layout::Entry* entry = layout.find(name);
  if (entry == nullptr) throw NotFoundError("the slot has no tensor ", quote(name));
  const View& view = entry->view;
  const DType dtype = to_dtype(tensor.scalar_type());
  if (view.dtype != dtype || tensor.sizes() != c10::IntArrayRef(view.shape)) {
    throw MismatchError("tensor ", quote(name), " is ", dtype.name(),
                        format_dims(tensor.sizes().vec()), ", but its slot holds ",
                        view.dtype.name(), format_dims(view.shape));
  }
  return view;
}

}  // namespace

Residency::Binding Residency::Binding::of(const at::Tensor& tensor) {
  return {{tensor.storage(), tensor.sizes().vec(), tensor.strides().vec(), tensor.storage_offset()},
          tensor.dtype(),
          tensor.is_conj(),
          tensor.is_neg()};
}

bool Residency::Binding::describes(const at::Tensor& tensor) const {
  return tensor.sizes().equals(placement.shape) && tensor.strides().equals(placement.strides) &&
         tensor.storage_offset() == placement.storage_offset && tensor.dtype() == dtype &&
         tensor.is_conj() == conj && tensor.is_neg() == neg;
}

// `set_data` would do, but that it refuses to cross between meta and a real device.
void Residency::Binding::apply(const at::Tensor& tensor) const {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::Device device = placement.storage.device();
  if (impl.device() != device) impl._change_backend_component_keys(device);
  impl.set_storage_and_dtype(placement.storage, dtype);
  impl.set_sizes_and_strides(placement.shape, placement.strides, placement.storage_offset);
  impl._set_conj(conj);
  impl._set_neg(neg);
}

Residency::Residency(NamedTensors tensors, std::string absence) : absence_(std::move(absence)) {
  std::unordered_set<const c10::TensorImpl*> seen;
  for (auto& [name, tensor] : tensors) {
    if (seen.insert(tensor.unsafeGetTensorImpl()).second) {
      members_.push_back({std::move(name), std::move(tensor)});
    }
  }
}

void Residency::attach(const TensorSet& slot) {
  StorageMaker maker(slot);
  std::vector<std::pair<Member*, Binding>> undo;
  undo.reserve(members_.size());
  try {
    for (Member& member : members_) {
      if (member.replaced()) continue;
      const Binding next{maker.place(find_match(slot.layout(), member.name, member.tensor)),
                         member.tensor.dtype()};
      undo.emplace_back(&member, Binding::of(member.tensor));
      next.apply(member.tensor);
    }
  } catch (...) {
    for (const auto& [member, before] : undo) before.apply(member->tensor);
    throw;
  }
  for (const auto& [member, before] : undo) {
    member->given = Binding::of(member->tensor);
    member->version = version_of(member->tensor);
  }
  attached_ = true;
}

void Residency::give_empty_storages(c10::Device device) {
  // The old storages are kept as keys, so that aliases find the same new one.
  std::unordered_map<const c10::StorageImpl*, std::pair<c10::Storage, c10::Storage>> made;
  for (Member& member : members_) {
    if (member.replaced()) continue;
    Binding binding = Binding::of(member.tensor);
    c10::Storage& storage = binding.placement.storage;
    auto& [old, fresh] = made[storage.unsafeGetStorageImpl()];
    if (!fresh) {
      old = storage;
      fresh = {c10::Storage::use_byte_size_t{}, storage.nbytes(), c10::DataPtr(nullptr, device)};
    }
    storage = fresh;
    binding.apply(member.tensor);
    member.given = Binding::of(member.tensor);
  }
}

void Residency::evict(c10::Device device) {
  // Storages that the program made are not ours to disable: it may hold other views of them.
  if (!std::exchange(attached_, false)) give_empty_storages(device);
  for (const Member& member : members_) {
    member.given_storage()->release_data_and_set_meta_custom_data_ptr_error_msg_(absence_);
  }
}

void Residency::forget() {
  attached_ = false;
  give_empty_storages(c10::DeviceType::Meta);
}

std::optional<std::string> Residency::find_edit() {
  std::optional<std::string> edited;
  for (const Member& member : members_) {
    if (member.given_storage() == nullptr || member.replaced()) continue;
    if (!member.given.describes(member.tensor)) {
      member.given.apply(member.tensor);
      edited = member.name;
    }
    if (attached_ && version_of(member.tensor) != member.version) edited = member.name;
  }
  return edited;
}

}  // namespace towline
