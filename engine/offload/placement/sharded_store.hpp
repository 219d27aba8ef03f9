#pragma once

#include <towline/engine/offload/placement/block_store.hpp>
#include <towline/transport/group.hpp>

namespace towline {

class Loop;

/// Blocks of which each of a group's ranks keeps an equal run of bytes, in host memory.
///
/// A fetch reads the other shards one-sidedly, so each rank keeps its own pace. Making the store,
/// `keep`, `open` and `close` are collectives.
class ShardedStore final : public BlockStore {
 public:
  /// `names` are the blocks'. The shards are pinned for `device`, if there is one.
  ShardedStore(BlockLayouts layouts, std::vector<std::string> names, Group group, Device* device);
  ~ShardedStore() override;

  /// What `host_bytes` is on the rank that holds the most.
  static uint64_t most_host_bytes(const BlockLayouts& layouts, int ranks);

  /// Keeps this rank's shard of `values`, which are on the host in the block's layout.
  /// Throws MismatchError on every rank unless all have the same.
  void keep(size_t block, const TensorSet& values);
  /// Once every block has been kept.
  void open();

  /// From now on each fetch is an all-gather, so all ranks must make the same fetches. A thread of
  /// the store's runs `prepare`, and has the group to itself until `close`. Once one fetch has
  /// failed, the ranks may be out of step, and all later ones fail.
  void gather_from_now_on(const std::function<void()>& prepare);

  Transfer read(size_t block, const Memory& into, std::optional<Event> after) override;
  Transfer fetch(size_t block, const Memory& into, std::optional<Event> after) override;
  uint64_t host_bytes() const override { return own_shards_.memory().size(); }
  void close() override;

 private:
  void gather(size_t block, const Memory& into, const std::optional<Event>& after);

  const std::vector<std::string> names_;
  const Group group_;
  /// By block and then rank: one tensor of bytes with the block's name, where it lies in the block.
  std::vector<std::vector<std::shared_ptr<const Layout>>> shards_;
  TensorSet own_shards_;
  std::optional<Window> window_;
  Copier copier_;
  /// The gathering thread's, until it has stopped.
  Status failure_;
  std::shared_ptr<void> reservation_;
  std::unique_ptr<Loop> gatherer_;
};

}  // namespace towline
