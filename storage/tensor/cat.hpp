#pragma once

#include <ATen/core/Tensor.h>

namespace towline {

enum class Copying : uint8_t { kIfNeeded, kAlways, kNever };

/// Works as `at::cat` does, but returns a view when the tensors are adjacent along `dim` in one
/// storage. Either way each tensor gets its part of the gradient. A view that needs a gradient
/// cannot be changed in place. If no tensor needs a gradient, autograd notices a change between
/// forward and backward only in the first tensor. Throws InvalidArgumentError if the tensors cannot
/// be joined, or with the reason if `copy` is kNever and a copy is needed.
at::Tensor cat(at::TensorList tensors, int64_t dim = 0, Copying copy = Copying::kIfNeeded);

}  // namespace towline
