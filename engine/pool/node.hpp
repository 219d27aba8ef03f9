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
  /// The most that it holds in memory. The default is four fifths of the memory that the machine or
  /// the container has.
  std::optional<uint64_t> capacity = {};
  /// The pool to join, as for Pool. With none, the node begins a pool and keeps its directory.
  std::string join = {};
  /// The folder that keeps the node's state through a restart. With an empty path it keeps nothing.
  /// The default is under `$XDG_STATE_HOME/towline` and is named for the listening address, or is
  /// empty if that has port 0.
  std::optional<std::filesystem::path> data_dir = {};
  /// The most bytes of versions in that folder. The default is the lesser of `capacity` and half of
  /// the space that is free, and a drain may exceed that default.
  std::optional<uint64_t> disk_capacity = {};
};

/// A node at one moment. The sizes are as in NodeInfo.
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
  /// The versions that lack replicas, of those whose repair is this node's task.
  uint64_t short_versions = 0;
  /// The versions that have a damaged extent on its disk.
  uint64_t damaged_versions = 0;

  // These count from the node's start.
  /// The bytes that it has copied from other nodes, for repairs, spare copies and hand-overs.
  uint64_t copied = 0;
  /// The bytes that it has served from disk, because they were not in memory.
  uint64_t served_from_disk = 0;
  /// The extents that failed their checksums on its disk, and that it has taken from replicas.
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
  /// The same with no data folder, and with checkpoints that are in memory. `capacity` and `join`
  /// are as in NodeOptions.
  explicit PoolNode(AgentOptions options = {}, std::optional<uint64_t> capacity = std::nullopt,
                    std::string_view join = {}, const Checkpoints& checkpoints = {});
  PoolNode(const PoolNode&) = delete;
  PoolNode& operator=(const PoolNode&) = delete;

  const std::string& address() const;
  AgentStats stats() const;

  // These two wait for no other process.
  NodeReport report() const;
  /// Not ok while it drains, or cannot reach the pool's directory.
  Status health() const;

  /// Adds a version that this node alone holds, without copying it. `tensors` must not change
  /// afterwards.
  VersionInfo adopt(std::string name, const TensorSet& tensors);

  /// Leaves the pool for good and takes no new version, but goes on serving. It hands what only it
  /// holds to other nodes, or else writes that to its data folder, however long this takes. Then it
  /// returns true once no reader, draft or store needs it, or false after `timeout`.
  bool drain(Duration timeout);
  /// The versions that would be lost if the node stopped now, as far as `drain` has found out.
  /// A draft's number is 0.
  std::vector<VersionInfo> at_stake() const;

 private:
  class NodeState;

  std::shared_ptr<NodeState> state_;
};

}  // namespace towline
