#pragma once

#include <towline/storage/layout/tensor_set.hpp>
#include <towline/storage/tensor/tensors.hpp>

namespace towline {

/// CPU and CUDA tensors as the transport takes them, where they lie. Until the result and its
/// copies are gone, their memory stays allocated and their storages cannot be resized. Each thread
/// keeps the layouts of up to seven sets, so that borrowing a like one is quick. Throws
/// InvalidArgumentError, naming the tensor, for one that is not plain strided memory.
TensorSet borrow(const NamedTensors& tensors);

/// A name and a tensor that need only outlive the call.
struct TensorRef {
  std::string_view name;
  const at::Tensor* tensor;
};

/// The same, for a caller that would have to copy its tensors' names and handles.
TensorSet borrow(std::span<const TensorRef> tensors);

/// One tensor, with an empty name.
TensorSet borrow(const at::Tensor& tensor);

/// The layout that `borrow` would give. It takes tensors on `meta` too.
Layout describe(const NamedTensors& tensors);

}  // namespace towline
