#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>

#include <towline/common/error.hpp>
#include <towline/storage/tensor/tensors.hpp>

namespace towline {
namespace {

/// By ScalarType. Matched by name, so that each PyTorch release gets the types that it has.
const std::vector<std::optional<DType>>& dtypes() {
  static const auto kTable = [] {
    std::vector<std::optional<DType>> table(static_cast<size_t>(c10::ScalarType::Undefined));
    for (size_t index = 0; index < table.size(); ++index) {
      const auto type = static_cast<c10::ScalarType>(index);
      if (!c10::isQIntType(type)) table[index] = DType::find(c10::getDtypeNames(type).first);
    }
    return table;
  }();
  return kTable;
}

}  // namespace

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

DType to_dtype(c10::ScalarType type) {
  const auto index = static_cast<size_t>(type);
  if (const auto found = index < dtypes().size() ? dtypes()[index] : std::nullopt) return *found;
  throw InvalidArgumentError("its dtype ", c10::toString(type), " is not supported",
                             c10::isQIntType(type) ? " (pass int_repr() and the scales)" : "");
}

c10::ScalarType to_scalar_type(DType dtype) {
  const auto found = std::ranges::find(dtypes(), std::optional(dtype));
  if (found == dtypes().end()) throw InvalidArgumentError("this PyTorch has no ", dtype.name());
  return static_cast<c10::ScalarType>(found - dtypes().begin());
}

}  // namespace towline
