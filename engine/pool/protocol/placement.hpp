#pragma once

#include <towline/engine/pool/protocol/node_calls.hpp>

// These functions decide which nodes get which arcs. VersionDraft, Repairer and Drainer call them
// on their own threads. They only calculate, and talk to no node.

namespace towline::pooling {

/// Gives a draft its shares, in proportion to the nodes' capacities and within their room.
/// Throws ResourceError.
void assign_shares(VersionRecord& draft, std::span<const NodeCapacity> candidates);

/// Returns new shares that bring each extent on `arc` up to `copies` holders, as far as there is
/// room. The shares are also added to `held`, and charged to `candidates`. If `displaces` is true,
/// reclaimable room counts as free.
std::vector<VersionRecord::Share> plan_copies(VersionRecord& held, Arc arc, uint64_t copies,
                                              std::span<NodeCapacity> candidates, bool displaces);

/// A move takes `arc`, which is the start or the whole of the share `from`, to another node.
struct ShareMove {
  /// This is an index into the records that `plan_moves` was given.
  size_t version;
  VersionRecord::Share from;
  Arc arc;
};

/// Returns what `joiner` should take from `nodes`, so that it holds about as much for its capacity
/// as they do. Only versions that were published before the wall time `joined` move.
std::vector<ShareMove> plan_moves(std::span<const VersionRecord> records,
                                  std::span<const NodeRecord> nodes, NodeCapacity joiner,
                                  uint64_t joined);

}  // namespace towline::pooling
