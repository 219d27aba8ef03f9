#pragma once

#include <span>

#include <towline/transport/group.hpp>

// This is the arithmetic of `Collective::all_reduce`, which runs it on its caller's thread.

namespace towline {

/// Combines `terms` into `result`, element by element and in order. Each term is as long as
/// `result`, which may be one of them. As in PyTorch, a NaN wins, integers wrap, and a sum of bools
/// is their "or".
using Reducer = void (*)(std::span<const std::byte* const> terms, std::span<std::byte> result,
                         Reduction reduction);

/// Returns the reducer for `dtype`, or throws InvalidArgumentError if there is none.
Reducer reducer_for(DType dtype);

}  // namespace towline
