#pragma once

#include <cstdint>

namespace towline {

enum class Reduction : uint8_t { kSum, kMin, kMax };

enum class ReducedType : uint8_t {
  kFloat32,
  kFloat64,
  kFloat16,
  kBfloat16,
  kInt64,
  kInt32,
  kInt16,
  kInt8,
  kUint8,
};

/// Arrays that are to be combined element by element and in order, with the result in place of the
/// first. As in PyTorch, a NaN wins, integers wrap, and 16-bit floats are added as float32.
struct ReducedTerms {
  /// The address of the first array, and the bytes from each array to the next.
  uint64_t first;
  uint64_t stride;
  uint64_t terms;
  uint64_t elements;
  ReducedType type;
  Reduction reduction;
};

}  // namespace towline
