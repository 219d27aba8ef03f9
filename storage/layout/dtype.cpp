#include <algorithm>
#include <array>

#include <towline/common/error.hpp>
#include <towline/storage/layout/dtype.hpp>

namespace towline {
namespace {

struct DTypeInfo {
  std::string_view name;
  uint8_t size;
  std::string_view safetensors = {};
};

// A row's position is its id on the wire, so new rows may only be appended.
constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {"uint8", 1, "U8"},
    {"uint16", 2, "U16"},
    {"uint32", 4, "U32"},
    {"uint64", 8, "U64"},
    {"int8", 1, "I8"},
    {"int16", 2, "I16"},
    {"int32", 4, "I32"},
    {"int64", 8, "I64"},
    {"bool", 1, "BOOL"},
    {"float16", 2, "F16"},
    {"bfloat16", 2, "BF16"},
    {"float32", 4, "F32"},
    {"float64", 8, "F64"},
    {"complex32", 4},
    {"bcomplex32", 4},
    {"complex64", 8, "C64"},
    {"complex128", 16},
    {"float8_e4m3fn", 1, "F8_E4M3"},
    {"float8_e4m3fnuz", 1, "F8_E4M3FNUZ"},
    {"float8_e5m2", 1, "F8_E5M2"},
    {"float8_e5m2fnuz", 1, "F8_E5M2FNUZ"},
    {"float8_e8m0fnu", 1, "F8_E8M0"},
    {"float8_e5m3fnu", 1},
    {"float4_e2m1fn_x2", 1, "F4"},
    {"bits1x8", 1},
    {"bits2x4", 1},
    {"bits4x2", 1},
    {"bits8", 1},
    {"bits16", 2},
    {"uint1", 1},
    {"uint2", 1},
    {"uint3", 1},
    {"uint4", 1},
    {"uint5", 1},
    {"uint6", 1},
    {"uint7", 1},
    {"int1", 1},
    {"int2", 1},
    {"int3", 1},
    {"int4", 1},
    {"int5", 1},
    {"int6", 1},
    {"int7", 1},
});

std::optional<DType> search(std::string_view name, std::string_view DTypeInfo::* column) {
  const auto* found = std::ranges::find(kDTypes, name, column);
  if (name.empty() || found == kDTypes.end()) return std::nullopt;
  return DType::from_id(static_cast<uint8_t>(found - kDTypes.begin()));
}

}  // namespace

DType DType::named(std::string_view name) {
  if (const auto found = find(name)) return *found;
  throw InvalidArgumentError("there is no dtype ", quote(name));
}

std::optional<DType> DType::find(std::string_view name) { return search(name, &DTypeInfo::name); }

std::optional<DType> DType::from_safetensors(std::string_view name) {
  return search(name, &DTypeInfo::safetensors);
}

DType DType::from_id(uint8_t id) {
  if (id >= kDTypes.size()) throw FormatError("dtype number ", int{id}, " is unknown");
  return DType(id);
}

std::string_view DType::name() const { return kDTypes[id_].name; }
std::string_view DType::safetensors_name() const { return kDTypes[id_].safetensors; }
uint64_t DType::size() const { return kDTypes[id_].size; }

}  // namespace towline
