#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace towline {

/// The port that is used when a pool's address gives none.
inline constexpr uint16_t kDefaultPoolPort = 7700;

/// One version of one name in a pool. A name's versions count from 1.
struct VersionInfo {
  std::string name;
  uint64_t version = 0;
  uint64_t tensors = 0;
  /// The size of one copy, with any files and metadata.
  uint64_t nbytes = 0;
  /// The copies of each extent that the publisher asked for.
  uint64_t replicas = 1;
  /// The fewest copies that any extent has on running nodes, as `Pool::list` finds them. A spare
  /// copy counts. At 0, the version cannot be read until a node brings it back.
  uint64_t live_replicas = 1;
  /// True if the version's copies are on disk.
  bool durable = false;
  /// The publisher's notes on the version, such as its training step.
  std::map<std::string, std::string> tags = {};

  bool operator==(const VersionInfo&) const = default;
};

/// A version, with its age and use.
struct VersionStatus {
  VersionInfo info;
  /// The time when publishing began, by the publisher's clock. It is absent for a version whose
  /// record is of format 2, which has no such field.
  std::optional<std::chrono::system_clock::time_point> published;
  /// The number of open Weights, in all processes, that keep the version on the nodes.
  uint64_t pins = 0;
};

/// One node of a pool.
struct NodeInfo {
  std::string address;
  uint64_t capacity = 0;
  /// The bytes of memory that are in use and cannot be freed for a new version.
  uint64_t used = 0;
  /// The further bytes of memory that are in use, but are freed when a new version needs them. They
  /// hold spare copies, and extents that are also on disk.
  uint64_t reclaimable = 0;
  /// This is 0 for a node that has no data folder.
  uint64_t disk_capacity = 0;
  uint64_t disk_used = 0;
  /// The bytes that the node has yet to receive for the copies that it is making.
  uint64_t repairing = 0;
  /// True if the node is stopping, and so takes nothing new.
  bool draining = false;
};

}  // namespace towline
