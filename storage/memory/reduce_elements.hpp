#pragma once

#include <cstring>
#include <type_traits>

#include <towline/storage/memory/anywhere.hpp>
#include <towline/storage/memory/reduction.hpp>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

// This is the arithmetic of a reduction. kernels.cu runs it on a GPU, and `Collective::all_reduce`
// on its caller's thread, so that ranks get the same values wherever their tensors are.

namespace towline::reducing {

#ifdef __CUDACC__
using Half = __half;
#elif defined(__aarch64__)
using Half = __fp16;
#else
using Half = _Float16;
#endif

/// A bfloat16, which is the upper half of a float32.
class Bfloat16 {
 public:
  TOWLINE_ANYWHERE explicit Bfloat16(float value) {
    uint32_t bits = 0;
    std::memcpy(&bits, &value, sizeof bits);
    const uint32_t to_nearest_even = 0x7fff + (bits >> 16U & 1U);
    const bool is_nan = (bits & 0x7fff'ffffU) > 0x7f80'0000U;
    bits_ = is_nan ? 0x7fc0 : (bits + to_nearest_even) >> 16U;
  }

  TOWLINE_ANYWHERE explicit operator float() const {
    const uint32_t bits = uint32_t{bits_} << 16U;
    float value = 0;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

 private:
  uint16_t bits_;
};

template <class T>
TOWLINE_ANYWHERE T combine(T first, T second, Reduction reduction) {
  if constexpr (std::is_floating_point_v<T>) {
    // NOLINTNEXTLINE(misc-redundant-expression): only a NaN differs from itself.
    if (reduction == Reduction::kSum || second != second) return first + second;
  } else if (reduction == Reduction::kSum) {
    return static_cast<T>(static_cast<uint64_t>(first) + static_cast<uint64_t>(second));
  }
  return (reduction == Reduction::kMin ? second < first : first < second) ? second : first;
}

/// Reduces elements of the type `Stored`, with arithmetic in the type `Working`.
template <class Stored, class Working = Stored>
TOWLINE_ANYWHERE void reduce_as(const ReducedTerms all, uint64_t start, uint64_t step) {
  // NOLINTBEGIN(performance-no-int-to-ptr)
  auto* const result = reinterpret_cast<Stored*>(all.first);
  for (uint64_t at = start; at < all.elements; at += step) {
    auto total = static_cast<Working>(result[at]);
    for (uint64_t term = 1; term < all.terms; ++term) {
      const Stored next = reinterpret_cast<const Stored*>(all.first + term * all.stride)[at];
      total = combine(total, static_cast<Working>(next), all.reduction);
    }
    result[at] = static_cast<Stored>(total);
  }
  // NOLINTEND(performance-no-int-to-ptr)
}

/// Reduces the elements `start`, `start + step` and so on.
TOWLINE_ANYWHERE void reduce_elements(const ReducedTerms& all, uint64_t start = 0,
                                      uint64_t step = 1) {
  switch (all.type) {
    case ReducedType::kFloat32:
      return reduce_as<float>(all, start, step);
    case ReducedType::kFloat64:
      return reduce_as<double>(all, start, step);
    case ReducedType::kFloat16:
      return reduce_as<Half, float>(all, start, step);
    case ReducedType::kBfloat16:
      return reduce_as<Bfloat16, float>(all, start, step);
    case ReducedType::kInt64:
      return reduce_as<int64_t>(all, start, step);
    case ReducedType::kInt32:
      return reduce_as<int32_t>(all, start, step);
    case ReducedType::kInt16:
      return reduce_as<int16_t>(all, start, step);
    case ReducedType::kInt8:
      return reduce_as<int8_t>(all, start, step);
    case ReducedType::kUint8:
      return reduce_as<uint8_t>(all, start, step);
  }
}

}  // namespace towline::reducing
