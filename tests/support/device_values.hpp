#pragma once

#include <ATen/ops/arange.h>

#include <towline/storage/tensor/arena.hpp>

// For PyTorch's CUDA tensors on the stand-in driver, where no operator can run.

namespace towline::test {

inline const c10::Device kGpu(c10::kCUDA, 0);

inline at::Tensor on_cpu(const at::Tensor& tensor) {
  return Arena::pack({{"t", tensor}}, Location())["t"];
}

inline at::Tensor values(int64_t first) { return at::arange(first, first + 12).view({3, 4}); }

}  // namespace towline::test
