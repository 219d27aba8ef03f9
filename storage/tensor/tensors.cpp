#include <algorithm>

#include <towline/common/error.hpp>
#include <towline/storage/tensor/tensors.hpp>

namespace towline {
namespace {

/// Returns the table from ScalarType to DType. Types are matched by name, so that each PyTorch
/// release gets the types that it has.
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
