#pragma once

#include <map>
#include <memory>

#include <towline/engine/pool/version_info.hpp>
#include <towline/storage/layout/checkpoint.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/agent.hpp>

namespace towline {

/// A node at one moment.
struct NodeReport {
  uint64_t capacity = 0;
  uint64_t used = 0;
  /// What each name's versions take of that.
  std::map<std::string, uint64_t> used_by_name;
  AgentStats stats;
};

/// Holds extents of a pool's versions in host memory. Any thread may use it.
/// Destroying it disconnects the clients and frees everything.
class PoolNode {
 public:
  using Checkpoints = std::vector<std::pair<std::string, TensorSet>>;

  /// Listens at once. It holds at most `capacity` bytes, by default four fifths of the memory that
  /// the machine or the container has. It joins the pool at `join`, which is as for Pool; or with
  /// none, begins a pool and keeps its directory. It adopts `checkpoints` before it serves that.
  explicit PoolNode(AgentOptions options = {}, std::optional<uint64_t> capacity = std::nullopt,
                    std::string_view join = {}, const Checkpoints& checkpoints = {});
  /// The same with checkpoints on disk, which it reads with their files and metadata before it
  /// listens. If they exceed the capacity together, it throws ResourceError and reads no tensor.
  /// `progress` may be null.
  PoolNode(AgentOptions options, std::optional<uint64_t> capacity, std::string_view join,
           const std::vector<std::pair<std::string, Checkpoint>>& checkpoints, Progress* progress);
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

  /// Leaves the pool for good and takes no new version, but goes on serving. Returns true once no
  /// version, draft or store that needs this node is in use, or false after `timeout`.
  bool drain(Duration timeout);

 private:
  class State;

  std::shared_ptr<State> state_;
};

}  // namespace towline
