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

}  // namespace towline
