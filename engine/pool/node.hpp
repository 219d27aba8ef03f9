#pragma once

#include <memory>

#include <towline/engine/pool/version_info.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/agent.hpp>

namespace towline {

class Directory;

/// Holds named, versioned, immutable sets of tensors in host memory, for Pool clients.
/// Any thread may use it. Destroying it disconnects the clients and frees everything.
class PoolNode {
 public:
  /// Listens at once. The node refuses versions beyond `capacity` bytes, which by default is four
  /// fifths of the memory that the machine or the container has.
  explicit PoolNode(AgentOptions options = {}, std::optional<uint64_t> capacity = std::nullopt);
  ~PoolNode();

  const std::string& address() const { return agent_.address(); }
  AgentStats stats() const { return agent_.stats(); }

  /// Adds a version without copying it. `tensors` must not change afterwards.
  VersionInfo adopt(std::string name, TensorSet tensors);

 private:
  Agent agent_;
  std::unique_ptr<Directory> directory_;
};

}  // namespace towline
