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
  /// The copies that were made of each extent.
  uint64_t replicas = 1;
  /// The fewest that are left of any extent, as `Pool::list` finds them. With none, it is lost.
  uint64_t live_replicas = 1;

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
  uint64_t used = 0;
};

}  // namespace towline
