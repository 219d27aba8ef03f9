#pragma once

#include <towline/transport/group/step.hpp>

namespace towline {

/// Each rank reduces its own share of every tensor, and then all collect the shares. Small tensors
/// are reduced whole by all, which saves a trade. `tensors` change only once all of it has worked.
/// The arithmetic is the host's, unless NCCL takes the whole of it.
void all_reduce(Step& step, int rank, int size, const TensorSet& tensors, Reduction reduction);

}  // namespace towline
