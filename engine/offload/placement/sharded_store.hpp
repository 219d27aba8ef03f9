#pragma once

#include <towline/engine/offload/placement/block_store.hpp>
#include <towline/transport/group.hpp>

namespace towline {

class Loop;

/// A store that splits each block evenly among a group's ranks, which keep their shards in host
/// memory. A fetch reads the other ranks' shards one-sidedly, so each rank keeps its own pace.
///
/// PlacedWeights makes and fills the store, and SlotRing fetches from it under the streamer's lock.
/// All-gathers run on the store's own thread, "towline-gather". The constructor, `keep`, `open` and
/// `close` are collectives.
class ShardedStore final : public BlockStore {
 public:
  /// `names` holds the blocks' paths. The shards are pinned for `device`, unless that is null.
  ShardedStore(BlockLayouts layouts, std::vector<std::string> names, Group group, Device* device);
  ~ShardedStore() override;

  /// Returns the value of `host_bytes` on the rank that holds the most.
  static uint64_t most_host_bytes(const BlockLayouts& layouts, int ranks);

  /// Keeps this rank's shard of `values`, which are on the host in the block's layout. Throws
  /// MismatchError on every rank unless all ranks have the same values.
  void keep(size_t block, const TensorSet& values);
  /// Lets the other ranks read this rank's shards. Call it once every block has been kept.
  void open();

  /// Makes each later fetch an all-gather, so all ranks must then make the same fetches. The
  /// store's thread runs `prepare`, and has the group to itself until `close`. After one fetch has
  /// failed the ranks may be out of step, so all later fetches fail.
  void gather_from_now_on(const std::function<void()>& prepare);

  Transfer read(size_t block, const Memory& into, std::optional<Event> after) override;
  Transfer fetch(size_t block, const Memory& into, std::optional<Event> after) override;
  uint64_t host_bytes() const override { return own_shards_.memory().size(); }
  void close() override;

 private:
  void gather(size_t block, const Memory& into, const std::optional<Event>& after);

  const std::vector<std::string> names_;
  const Group group_;
  /// Each shard's layout, by block and then by rank. A layout has one tensor of bytes, which has
  /// the block's name and lies at the shard's offset in the block.
  std::vector<std::vector<std::shared_ptr<const Layout>>> shards_;
  TensorSet own_shards_;
  std::optional<Window> window_;
  Copier copier_;
  /// The first failure of an all-gather. Only the gathering thread touches it until that thread has
  /// stopped.
  Status failure_;
  std::shared_ptr<void> reservation_;
  std::unique_ptr<Loop> gatherer_;
};

}  // namespace towline
