#pragma once

#include <functional>

#include <towline/transport/backend/job.hpp>
#include <towline/transport/backend/nic_locality.hpp>

namespace towline {

/// A stretch has at most this many pieces, and `Backlog::kSliceBytes` bytes.
inline constexpr uint32_t kStretchPieces = 64;

/// Returns the affinity for bytes that move between memory with these costs.
using AffinityOf = std::function<Affinity(const PortCosts& here, const PortCosts& there)>;

/// Fills in the batch's `affinity` or its `stretches`, so that every byte has the affinity of its
/// own two zones. A plan with several affinities is reordered to keep each one's pieces together.
/// The zones must cover the batch's memory and the grant. A link calls this from `Link::steer`, on
/// any thread.
void assign_affinities(Batch& batch, std::span<const Zone> here, std::span<const Zone> there,
                       const AffinityOf& affinity_of);

}  // namespace towline
