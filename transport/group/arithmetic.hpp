#pragma once

#include <span>

#include <towline/transport/group.hpp>

namespace towline {

/// Throws InvalidArgumentError for a type that `reduce` does not take.
void check_reducible(DType dtype);

/// Combines `terms`, element by element and in order. Each is as long as `result`, which may be one
/// of them. As in PyTorch, a NaN wins, integers wrap, and a sum of bools is their "or".
void reduce(std::span<const std::byte* const> terms, std::span<std::byte> result, DType dtype,
            Reduction reduction);

}  // namespace towline
