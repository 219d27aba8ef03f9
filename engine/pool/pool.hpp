#pragma once

#include <towline/engine/pool/weights.hpp>
#include <towline/storage/layout/checkpoint.hpp>
#include <towline/transport/agent.hpp>
#include <towline/transport/group.hpp>

namespace towline {

namespace pooling {
class PoolClient;
}

/// A client of a pool. Copies are the same client, and any thread may use one.
/// A call that needs a lost node or directory fails, and the next one reconnects.
class Pool {
 public:
  /// Connects at once, through `agent`. The address is "HOST:PORT" of the node that began the pool,
  /// or "etcd://HOST:PORT,OTHER:PORT/FOLDER".
  Pool(std::string_view address, Agent agent);
  /// Connects at once, through a new agent that does not listen.
  explicit Pool(std::string_view address, AgentOptions options = {});

  const Agent& agent() const;
  /// Returns the connection to the node that began the pool. With etcd, it is a connection to any
  /// node.
  Peer peer() const;

  /// Copies `tensors` to the nodes as the newest version of `name`, whole or not at all.
  VersionInfo publish(const std::string& name, const TensorSet& tensors,
                      const PublishOptions& options = {}) const;

  /// Publishes a checkpoint, with its files and metadata. It reads the tensors through a buffer of
  /// 32 MiB, once the nodes have made room for them all.
  VersionInfo publish(const std::string& name, const Checkpoint& checkpoint,
                      const PublishOptions& options = {}) const;

  /// Writes some tensors of the version that is being published, and waits until they have landed.
  using Write = std::function<void(const TensorSet&)>;
  /// Publishes a version in parts, so that its tensors need not all exist at once. Nothing is
  /// published if `write_all` throws, or leaves a tensor of `layout` unwritten.
  VersionInfo publish(const std::string& name, const Layout& layout,
                      const std::function<void(const Write&)>& write_all,
                      const PublishOptions& options = {}) const;

  /// Publishes a version as a collective. Each rank of `group` gives its shards and their positions
  /// in the whole tensors. A shard that several ranks hold is taken from one of them. Throws on
  /// every rank unless the shards make whole tensors.
  VersionInfo publish(const std::string& name, const TensorSet& shards, const Positions& positions,
                      const Group& group, const PublishOptions& options = {}) const;

  /// The tensors or shards that one process publishes, which need not all exist at once.
  struct Parts {
    /// Takes some of the tensors, with the positions of those that are shards. The caller may
    /// change them as soon as it returns. Tensors that are tied must come in the same call.
    using WriteShards = std::function<void(const TensorSet&, const Positions&)>;

    /// Gives each tensor once to its argument.
    std::function<void(const WriteShards&)> write_all;
    /// The tensors and their positions, if they are known beforehand. Otherwise, unless the
    /// publisher keeps a copy for `delta`, the pool needs room for the version twice until it is
    /// complete.
    std::shared_ptr<const Layout> layout = {};
    Positions positions = {};
    /// True if the tensors are on a GPU, where comparing them costs little.
    bool on_device = false;
  };

  /// Publishes a version in parts. Unless `group` is null, this is a collective like the one above.
  VersionInfo publish(const std::string& name, const Parts& parts, const Group* group,
                      const PublishOptions& options = {}) const;

  /// Pins `version`, or the one that is newest now. Throws NotFoundError.
  std::shared_ptr<const Weights> open(const std::string& name,
                                      std::optional<uint64_t> version = std::nullopt) const;

  /// Pins the newest version once it is above `after` and can be read. If this client has seen
  /// version `after`, and the pool has lost its numbering since, any newer version will do. It
  /// waits through an outage of the directory of up to six times `peer_timeout`. Throws
  /// TimeoutError.
  std::shared_ptr<const Weights> wait(const std::string& name, uint64_t after = 0,
                                      std::optional<Duration> timeout = std::nullopt) const;

  /// Returns every version, sorted by name and then by number.
  std::vector<VersionInfo> list() const;
  /// Returns the versions of `name`, sorted by number. Throws NotFoundError.
  std::vector<VersionStatus> status(const std::string& name) const;
  /// Returns the nodes that answer.
  std::vector<NodeInfo> nodes() const;

  /// Removes `version`, or every version of `name`, and returns the removed versions. Throws
  /// NotFoundError.
  std::vector<VersionInfo> remove(const std::string& name,
                                  std::optional<uint64_t> version = std::nullopt) const;

  /// Cancels the reads and gives up the pins, as dropping the last Pool and Weights does. The agent
  /// stays open.
  void close() const;

 private:
  std::shared_ptr<pooling::PoolClient> client_;
};

}  // namespace towline
