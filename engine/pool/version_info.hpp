#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace towline {

/// The port of a pool address that states none.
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
  /// copy counts. With none, the version cannot be read until a node brings it back.
  uint64_t live_replicas = 1;
  /// Whether its copies are on disk.
  bool durable = false;

  bool operator==(const VersionInfo&) const = default;
};

/// A version, with its age and use.
struct VersionStatus {
  VersionInfo info;
  /// When publishing began, by the publisher's clock. A record of format 2 does not say.
  std::optional<std::chrono::system_clock::time_point> published;
  /// How many open Weights keep it on the nodes, in all processes.
  uint64_t pins = 0;
};

/// One node of a pool.
struct NodeInfo {
  std::string address;
  uint64_t capacity = 0;
  /// The memory that a new version cannot have.
  uint64_t used = 0;
  /// The memory that is in use besides, and gives way to a new version. It holds spare copies, and
  /// what is also on disk.
  uint64_t reclaimable = 0;
  /// Zero for a node that has no data folder.
  uint64_t disk_capacity = 0;
  uint64_t disk_used = 0;
  /// The bytes that it has yet to receive of the copies that it is making.
  uint64_t repairing = 0;
  /// Whether it is stopping. It then takes nothing new.
  bool draining = false;
};

}  // namespace towline
