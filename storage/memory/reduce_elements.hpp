#pragma once

#include <cstring>
#include <type_traits>

#include <towline/storage/memory/anywhere.hpp>
#include <towline/storage/memory/reduction.hpp>

// This is the arithmetic of a reduction. kernels.cu runs it on a GPU, and `Collective::all_reduce`
// on its caller's thread, so that ranks get the same values wherever their tensors are.

namespace towline::reducing {

#ifdef __CUDACC__
using Half = __half;  // kernels.cu includes its header first.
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

// A GPU's neighbouring threads take neighbouring elements. The host takes many at once, which lets
// the compiler use its vector instructions.
#ifdef __CUDACC__
inline constexpr uint64_t kBatch = 1;
#else
inline constexpr uint64_t kBatch = 256;
#endif

/// Reduces `kCount` elements of the type `Stored` from `at` on, in the type `Working`.
template <class Stored, class Working, Reduction kReduction, uint64_t kCount>
TOWLINE_ANYWHERE void reduce_batch(const ReducedTerms& all, uint64_t at) {
  // NOLINTBEGIN(performance-no-int-to-ptr,*-avoid-c-arrays)
  Stored* const result = reinterpret_cast<Stored*>(all.first) + at;
  Working totals[kCount];
  for (uint64_t i = 0; i < kCount; ++i) totals[i] = static_cast<Working>(result[i]);
  for (uint64_t term = 1; term < all.terms; ++term) {
    const Stored* next = reinterpret_cast<const Stored*>(all.first + term * all.stride) + at;
    for (uint64_t i = 0; i < kCount; ++i) {
      totals[i] = combine(totals[i], static_cast<Working>(next[i]), kReduction);
    }
  }
  for (uint64_t i = 0; i < kCount; ++i) result[i] = static_cast<Stored>(totals[i]);
  // NOLINTEND(performance-no-int-to-ptr,*-avoid-c-arrays)
}

template <class Stored, class Working, Reduction kReduction>
TOWLINE_ANYWHERE void reduce_share(const ReducedTerms& all, uint64_t thread, uint64_t threads) {
  const uint64_t batched = all.elements / kBatch * kBatch;
  for (uint64_t at = thread * kBatch; at < batched; at += threads * kBatch) {
    reduce_batch<Stored, Working, kReduction, kBatch>(all, at);
  }
  for (uint64_t at = batched + thread; at < all.elements; at += threads) {
    reduce_batch<Stored, Working, kReduction, 1>(all, at);
  }
}

template <class Stored, class Working = Stored>
TOWLINE_ANYWHERE void reduce_as(const ReducedTerms& all, uint64_t thread, uint64_t threads) {
  switch (all.reduction) {
    case Reduction::kSum:
      return reduce_share<Stored, Working, Reduction::kSum>(all, thread, threads);
    case Reduction::kMin:
      return reduce_share<Stored, Working, Reduction::kMin>(all, thread, threads);
    case Reduction::kMax:
      return reduce_share<Stored, Working, Reduction::kMax>(all, thread, threads);
  }
}

/// Reduces the elements that fall to one of several threads.
TOWLINE_ANYWHERE void reduce_elements(const ReducedTerms& all, uint64_t thread = 0,
                                      uint64_t threads = 1) {
  switch (all.type) {
    case ReducedType::kFloat32:
      return reduce_as<float>(all, thread, threads);
    case ReducedType::kFloat64:
      return reduce_as<double>(all, thread, threads);
    case ReducedType::kFloat16:
      return reduce_as<Half, float>(all, thread, threads);
    case ReducedType::kBfloat16:
      return reduce_as<Bfloat16, float>(all, thread, threads);
    case ReducedType::kInt64:
      return reduce_as<int64_t>(all, thread, threads);
    case ReducedType::kInt32:
      return reduce_as<int32_t>(all, thread, threads);
    case ReducedType::kInt16:
      return reduce_as<int16_t>(all, thread, threads);
    case ReducedType::kInt8:
      return reduce_as<int8_t>(all, thread, threads);
    case ReducedType::kUint8:
      return reduce_as<uint8_t>(all, thread, threads);
  }
}

}  // namespace towline::reducing
