#pragma once

#include <set>
#include <span>

#include <towline/engine/pool/protocol/record.hpp>

// These functions count the copies that a record's shares make. Directory, VersionDraft,
// ShareLocator and placement.hpp call them, as do a node's Repairer, Drainer, Evictor and
// ShareReconciler. Any thread may call them. They count every share of the record that they are
// given, so callers first leave out those that must not count.

namespace towline::pooling {

/// A segment is an arc within which no share begins or ends, so the same nodes hold all of it.
struct CoverageSegment {
  Arc arc;
  std::set<NodeId> holders;
};

/// Cuts `arc` into segments. No segment wraps round past the circle's last place.
std::vector<CoverageSegment> segments_of(const VersionRecord& record, Arc arc);

/// Returns the fewest nodes that hold any one extent on `arc`. Extents that the node `beside` holds
/// are skipped, and the result is UINT64_MAX if that leaves none.
uint64_t fewest_copies(const VersionRecord& record, Arc arc, std::optional<NodeId> beside = {});

/// Returns the record with only the undamaged shares of `nodes`.
VersionRecord live_part(const VersionRecord& record, std::span<const NodeRecord> nodes);
/// Returns the record with only the undamaged shares of those `nodes` that are not draining.
VersionRecord staying_part(const VersionRecord& record, std::span<const NodeRecord> nodes);

/// A role says what a share adds to the shares before it in the record.
enum class ShareRole : uint8_t {
  kReplica,  ///< It is among the copies that the publisher asked for.
  kSpare,    ///< It is among the second copies, and gives way when a new version needs its room.
  kSurplus,  ///< It adds nothing that is wanted.
};

/// Returns the role of `node`'s share on `arc`. A share that `record` lacks is taken to come last.
ShareRole role_of(const VersionRecord& record, NodeId node, Arc arc);

}  // namespace towline::pooling
