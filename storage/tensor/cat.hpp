#pragma once

#include <ATen/core/Tensor.h>

namespace towline {

enum class Copying : uint8_t { kIfNeeded, kAlways, kNever };

/// `at::cat`, but a view where the tensors are neighbours in one storage along `dim`. Either way
/// each gets its part of the gradient. A view that needs a gradient cannot be changed in place.
/// If none needs one, autograd notices a change between forward and backward only in the first.
/// Throws InvalidArgumentError if they cannot be joined, or with the reason if kNever cannot be
/// met.
at::Tensor cat(at::TensorList tensors, int64_t dim = 0, Copying copy = Copying::kIfNeeded);

}  // namespace towline
