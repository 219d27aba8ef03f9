#pragma once

#include <towline/engine/pool/protocol/node_calls.hpp>

// Which nodes get which arcs. These functions only calculate.

namespace towline::pooling {

/// Gives a draft its shares, in proportion to the nodes' capacities and within their room.
/// Throws ResourceError.
void assign_shares(VersionRecord& draft, std::span<const NodeCapacity> candidates);

/// New shares that bring each extent on `arc` up to `copies` holders, as far as there is room.
/// They are added to `held` and charged to `vacancies`. If `displaces`, reclaimable room counts.
std::vector<VersionRecord::Share> plan_copies(VersionRecord& held, Arc arc, uint64_t copies,
                                              std::span<NodeCapacity> candidates, bool displaces);

/// The start or the whole of a share, which is to move to another node.
struct ShareMove {
  /// An index into the records.
  size_t version;
  VersionRecord::Share from;
  Arc arc;
};

/// What `joiner` should take from `nodes`, so that it holds about as much for its capacity as they
/// do. Only versions that were published before `joined` move.
std::vector<ShareMove> plan_moves(std::span<const VersionRecord> records,
                                  std::span<const NodeRecord> nodes, NodeCapacity joiner,
                                  uint64_t joined);

}  // namespace towline::pooling
