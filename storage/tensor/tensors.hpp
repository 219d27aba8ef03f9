#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <utility>
#include <vector>

#include <towline/storage/layout/dtype.hpp>

namespace towline {

/// A list of named tensors, whose order matters.
using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Throws InvalidArgumentError for a quantised type, whose scales are not among its bytes.
DType to_dtype(c10::ScalarType type);

/// Throws InvalidArgumentError for a type that this PyTorch is too old to have.
c10::ScalarType to_scalar_type(DType dtype);

}  // namespace towline
