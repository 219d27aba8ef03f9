#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace towline::vae {

/// A checksum of tensors' dtypes, shapes, strides and bytes, which finds accidents and not
/// forgeries. A GPU sums its tensors itself, in a few launches for all of them, and so gives
/// another checksum than the host would. Tensors on `meta` and wrapper subclasses count by their
/// dtypes and shapes alone.
uint64_t fingerprint(const std::vector<at::Tensor>& tensors);

/// A checksum for each tensor that is the same for equal values, whatever their strides and device.
/// It is slower, since it waits for the device once for each.
std::vector<uint64_t> fingerprint_values(const std::vector<at::Tensor>& tensors);

}  // namespace towline::vae
