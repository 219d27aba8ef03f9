#pragma once

#include <towline/storage/layout/tensor_set.hpp>
#include <towline/storage/tensor/tensors.hpp>

namespace towline {

/// Describes CPU and CUDA tensors for the transport, without copying them. Until the result and its
/// copies are destroyed, the tensors' memory stays allocated and their storages cannot be resized.
/// Each thread caches the layouts of up to seven sets, so that borrowing a similar set again is
/// quick. Throws InvalidArgumentError, naming the tensor, for a tensor that is not plain strided
/// memory.
TensorSet borrow(const NamedTensors& tensors);

/// A name and a tensor that need only outlive the call.
struct TensorRef {
  std::string_view name;
  const at::Tensor* tensor;
};

/// Borrows tensors by reference, which saves the caller from copying their names and handles.
TensorSet borrow(std::span<const TensorRef> tensors);

/// Borrows one tensor, under an empty name.
TensorSet borrow(const at::Tensor& tensor);

/// Returns the layout that `borrow` would give. Unlike `borrow`, it accepts tensors on `meta`.
Layout describe(const NamedTensors& tensors);

}  // namespace towline
