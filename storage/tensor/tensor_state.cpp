#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <towline/storage/tensor/tensor_state.hpp>

namespace towline {

bool is_plain(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrappers({Python, Functionalize, ZeroTensor});
  return tensor.defined() && !tensor.key_set().has_any(kWrappers) &&
         !c10::impl::tls_is_dispatch_key_included(FuncTorchDynamicLayerFrontMode) &&
         tensor.layout() == c10::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
         !tensor._fw_grad(0).defined();
}

void note_change(const NamedTensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  }
}

void VersionCounts::add(const at::Tensor& tensor) {
  if (count_of(tensor).enabled()) counts_.push_back(count_of(tensor));
}

void VersionCounts::note_write() const {
  for (c10::VariableVersion& count : counts_) count.bump();
}

void give_version_count(const at::Tensor& tensor) {
  if (!tensor.is_inference()) return;
  const c10::InferenceMode ordinary(false);
  const auto twin = c10::make_intrusive<c10::TensorImpl>(c10::Storage(tensor.storage()),
                                                         tensor.key_set(), tensor.dtype());
  twin->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  tensor.unsafeGetTensorImpl()->shallow_copy_from(twin);
  tensor.unsafeGetTensorImpl()->set_version_counter(c10::VariableVersion(0));
}

}  // namespace towline
