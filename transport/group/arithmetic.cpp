#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include <towline/transport/group/arithmetic.hpp>

namespace towline {
namespace {

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

/// A bfloat16, which is the upper half of a float32.
class Bfloat16 {
 public:
  Bfloat16() = default;
  explicit Bfloat16(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t to_nearest_even = 0x7fff + (bits >> 16U & 1U);
    bits_ = std::isnan(value) ? 0x7fc0 : (bits + to_nearest_even) >> 16U;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits_} << 16U); }

 private:
  uint16_t bits_ = 0;
};

template <class T>
T combine(T first, T second, Reduction reduction) {
  if constexpr (std::is_floating_point_v<T>) {
    if (reduction == Reduction::kSum || std::isnan(second)) return first + second;
  } else if (reduction == Reduction::kSum) {
    return static_cast<T>(static_cast<uint64_t>(first) + static_cast<uint64_t>(second));
  }
  return reduction == Reduction::kMin ? std::min(first, second) : std::max(first, second);
}

/// A `Reducer` for elements of type `Stored`, which does its arithmetic in the type `Working`.
template <class Stored, class Working = Stored>
void reduce_as(std::span<const std::byte* const> terms, std::span<std::byte> result,
               Reduction reduction) {
  constexpr size_t kBlock = 1024;
  std::array<Stored, kBlock> stored{};
  std::array<Working, kBlock> total{};
  for (size_t at = 0; at < result.size(); at += sizeof stored) {
    const size_t bytes = std::min(sizeof stored, result.size() - at);
    const size_t count = bytes / sizeof(Stored);
    for (size_t term = 0; term < terms.size(); ++term) {
      std::memcpy(static_cast<void*>(stored.data()), terms[term] + at, bytes);
      for (size_t i = 0; i < count; ++i) {
        const auto value = static_cast<Working>(stored[i]);
        total[i] = term == 0 ? value : combine(total[i], value, reduction);
      }
    }
    for (size_t i = 0; i < count; ++i) stored[i] = static_cast<Stored>(total[i]);
    std::memcpy(&result[at], stored.data(), bytes);
  }
}

void reduce_bools(std::span<const std::byte* const> terms, std::span<std::byte> result,
                  Reduction reduction) {
  reduce_as<uint8_t>(terms, result, reduction == Reduction::kMin ? reduction : Reduction::kMax);
}

}  // namespace

Reducer reducer_for(DType dtype) {
  static constexpr auto kReducers = std::to_array<std::pair<std::string_view, Reducer>>({
      {"float32", reduce_as<float>},
      {"float64", reduce_as<double>},
      {"float16", reduce_as<Half, float>},
      {"bfloat16", reduce_as<Bfloat16, float>},
      {"int64", reduce_as<int64_t>},
      {"int32", reduce_as<int32_t>},
      {"int16", reduce_as<int16_t>},
      {"int8", reduce_as<int8_t>},
      {"uint8", reduce_as<uint8_t>},
      {"bool", reduce_bools},
  });
  for (const auto& [name, reducer] : kReducers) {
    if (name == dtype.name()) return reducer;
  }
  throw InvalidArgumentError("all_reduce cannot do arithmetic on ", dtype.name());
}

}  // namespace towline
