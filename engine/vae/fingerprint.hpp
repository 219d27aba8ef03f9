#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace towline::vae {

/// Returns one checksum of the tensors' dtypes, shapes, strides and bytes, which detects accidents
/// and not forgeries. A GPU sums its tensors itself, in a few launches for all of them, and so
/// gives a different checksum from the host's. For tensors on `meta` and for wrapper subclasses,
/// only the dtype and shape count.
uint64_t fingerprint(const std::vector<at::Tensor>& tensors);

/// Returns a checksum for each tensor that is the same for equal values, whatever their strides and
/// device. It is slower than `fingerprint`, since it waits for the device once for each tensor.
std::vector<uint64_t> fingerprint_values(const std::vector<at::Tensor>& tensors);

}  // namespace towline::vae
