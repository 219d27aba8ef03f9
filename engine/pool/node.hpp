#pragma once

#include <filesystem>
#include <map>
#include <memory>

#include <towline/engine/pool/version_info.hpp>
#include <towline/storage/layout/checkpoint.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/agent.hpp>

namespace towline {

/// A node's settings, beside those of its agent.
struct NodeOptions {
  /// The most bytes that the node holds in memory. The default is four fifths of the memory that
  /// the machine or the container has.
  std::optional<uint64_t> capacity = {};
  /// The address of the pool to join, written as for Pool. If it is empty, the node begins a new
  /// pool and keeps that pool's directory.
  std::string join = {};
  /// The folder that keeps the node's state through a restart. With an empty path it keeps nothing.
  /// The default is under `$XDG_STATE_HOME/towline` and is named for the listening address, or is
  /// empty if that has port 0.
  std::optional<std::filesystem::path> data_dir = {};
  /// The most bytes of versions in that folder. The default is the lesser of `capacity` and half of
  /// the space that is free, and a drain may exceed that default.
  std::optional<uint64_t> disk_capacity = {};
};

/// A snapshot of one node. The fields that NodeInfo also has mean the same here.
struct NodeReport {
  uint64_t capacity = 0;
  uint64_t used = 0;
  /// The memory that each name's versions take, reclaimable or not.
  std::map<std::string, uint64_t> used_by_name;
  AgentStats stats;
  uint64_t reclaimable = 0;
  uint64_t disk_capacity = 0;
  uint64_t disk_used = 0;
  uint64_t repairing = 0;
  bool draining = false;
  /// The number of versions that lack replicas and that this node is responsible for repairing.
  uint64_t short_versions = 0;
  /// The number of versions that have a damaged extent on the node's disk.
  uint64_t damaged_versions = 0;

  // The remaining fields are totals since the node started.
  /// The bytes that the node has copied from other nodes, for repairs, spare copies and hand-overs.
  uint64_t copied = 0;
  /// The bytes that the node has served from disk, because they were not in memory.
  uint64_t served_from_disk = 0;
  /// The number of extents that failed their checksums on disk and were replaced from replicas.
  uint64_t mended_extents = 0;
};

/// Holds extents of a pool's versions, in host memory and in its data folder. Any thread may use
/// it. Destroying it disconnects the clients and frees the memory, so call `drain` first.
class PoolNode {
 public:
  using Checkpoints = std::vector<std::pair<std::string, TensorSet>>;

  /// Listens at once, and serves what its data folder holds. It first reads `checkpoints`, with
  /// their files and metadata, and publishes those that the pool has not had from it before. If
  /// they exceed the capacity together, it throws ResourceError and reads no tensor.
  PoolNode(const NodeOptions& node, AgentOptions agent,
           const std::vector<std::pair<std::string, Checkpoint>>& checkpoints = {},
           Progress* progress = nullptr);
  /// Starts a node that has no data folder, from checkpoints that are already in memory. `capacity`
  /// and `join` mean what they do in NodeOptions.
  explicit PoolNode(AgentOptions options = {}, std::optional<uint64_t> capacity = std::nullopt,
                    std::string_view join = {}, const Checkpoints& checkpoints = {});
  PoolNode(const PoolNode&) = delete;
  PoolNode& operator=(const PoolNode&) = delete;

  const std::string& address() const;
  AgentStats stats() const;

  // `report` and `health` never wait for another process.
  NodeReport report() const;
  /// Returns a failure while the node is draining, or cannot reach the pool's directory.
  Status health() const;

  /// Adds a version that this node alone holds, without copying it. `tensors` must not change
  /// afterwards.
  VersionInfo adopt(std::string name, const TensorSet& tensors);

  /// Leaves the pool for good. The node takes no new version, but goes on serving. It hands the
  /// extents that it alone holds to other nodes, or else writes them to its data folder, however
  /// long that takes. Then it returns true once no reader, unfinished publish or store needs the
  /// node, or false after `timeout`.
  bool drain(Duration timeout);
  /// Returns the versions that would be lost if the node stopped now, as far as `drain` has found
  /// out. A version that is still being published has the number 0.
  std::vector<VersionInfo> at_stake() const;

 private:
  class NodeState;

  std::shared_ptr<NodeState> state_;
};

}  // namespace towline
