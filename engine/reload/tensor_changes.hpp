#pragma once

#include <ATen/core/Tensor.h>

#include <map>

#include <towline/storage/layout/changes/change_block.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/storage/memory/device.hpp>

// `SparseUpdate` checks and changes a model's tensors with these, on threads of its own. The work
// that is queued on the tensors' devices must have ended.

namespace towline {

/// Takes the checksums of tensors where they lie. One thread may use it, and it keeps its buffers
/// from one call to the next.
class TensorChecksummer {
 public:
  /// Returns a checksum of the tensors' bytes, with any gaps between their elements. It can be
  /// compared only with another of the same tensors.
  uint64_t checksum(const TensorSet& tensors);

 private:
  std::map<Device*, std::shared_ptr<Stream>> streams_;
  std::shared_ptr<Allocation> pinned_;
};

/// Casts the new bits of some elements from `dtype`, and puts them in `tensor`. Their offsets are
/// those of a row-major tensor of that dtype. Returns false if any of them is a NaN, since a cast
/// of the whole tensor could give that other bits. The tensor must then be read densely.
bool assign_cast_changes(std::span<const ChangeBlock> blocks, DType dtype,
                         const at::Tensor& tensor);

}  // namespace towline
