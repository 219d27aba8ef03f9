#pragma once

#include <towline/transport/group/step.hpp>

// The steps that use NCCL. It sees only scratch memory, so an abort leaves no tensor half written
// and no kernel at work on one.

namespace towline {

/// A step of the whole group, which gives each rank's mesh its communicator.
void start_nccl(Step& step, Mesh& mesh, int size, Device& device);

/// Moves what a trade's ranks have offered and chosen. False, with nothing moved, unless every rank
/// has a communicator and all of its tensors on that GPU.
bool trade_on_nccl(Step& step, const std::vector<const TensorSet*>& send,
                   std::span<const Step::Arrival> arrivals);

/// Reduces `flat`, which is scratch memory on the communicator's GPU; or if any rank's is not,
/// returns false. NCCL would need a communicator of their own for fewer than all ranks.
bool all_reduce_on_nccl(Step& step, const std::string& call, const TensorSet& flat,
                        Reduction reduction);

}  // namespace towline
