#pragma once

#include <set>
#include <span>

#include <towline/engine/pool/protocol/record.hpp>

// How many copies a record's shares make. These functions count every share of the record that they
// are given, so callers first leave out those that must not count.

namespace towline::pooling {

/// An arc within which no share begins or ends, and the nodes that hold it.
struct CoverageSegment {
  Arc arc;
  std::set<NodeId> holders;
};

/// The stretches that make up `arc`. None runs on past the circle's last place.
std::vector<CoverageSegment> segments_of(const VersionRecord& record, Arc arc);

/// The fewest nodes that hold any one extent on `arc`.
uint64_t fewest_copies(const VersionRecord& record, Arc arc, std::optional<NodeId> beside = {});

/// The record with only the undamaged shares of `nodes`.
VersionRecord live_part(const VersionRecord& record, std::span<const NodeRecord> nodes);
/// The same without the nodes that are leaving.
VersionRecord staying_part(const VersionRecord& record, std::span<const NodeRecord> nodes);

/// What a share adds to the shares before it in the record.
enum class ShareRole : uint8_t {
  kReplica,  ///< It is among the copies that the publisher asked for.
  kSpare,    ///< It is among the second copies, and gives way when a new version needs its room.
  kSurplus,  ///< It adds nothing that is wanted.
};

/// A share that `record` does not have is taken to come last.
ShareRole role_of(const VersionRecord& record, NodeId node, Arc arc);

}  // namespace towline::pooling
