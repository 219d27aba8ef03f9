#pragma once

#include <towline/engine/source.hpp>

namespace towline {

/// Each block's packed layout, or null for a block that is not streamed.
using BlockLayouts = std::vector<std::shared_ptr<const Layout>>;

/// Holds the streamed blocks while they are not running.
///
/// PlacedWeights chooses and fills the store, and SlotRing fetches from it. Both call it on
/// whichever thread holds the streamer's lock, so only one thread uses it at a time.
class BlockStore {
 public:
  explicit BlockStore(BlockLayouts layouts) : layouts_(std::move(layouts)) {}
  BlockStore(const BlockStore&) = delete;
  BlockStore& operator=(const BlockStore&) = delete;
  virtual ~BlockStore() = default;

  const BlockLayouts& layouts() const { return layouts_; }

  /// Fills the start of `into` with a block, once `after` has ended.
  virtual Transfer read(size_t block, const Memory& into, std::optional<Event> after) = 0;
  /// Reads a block as part of the prefetch schedule. If the store is collective, every rank must
  /// make the same fetches.
  virtual Transfer fetch(size_t block, const Memory& into, std::optional<Event> after) {
    return read(block, into, std::move(after));
  }
  /// Returns the bytes of this process's host memory that hold blocks.
  virtual uint64_t host_bytes() const { return 0; }
  /// Blocks until no other rank needs this store. Call it when no fetch is under way.
  virtual void close() {}

  /// Returns a copy of a block in a new allocation.
  TensorSet pull(size_t block, Location location = {});

 private:
  const BlockLayouts layouts_;
};

/// A store that reads each block from a source every time.
class SourceStore final : public BlockStore {
 public:
  SourceStore(BlockLayouts layouts, std::shared_ptr<const Source> source)
      : BlockStore(std::move(layouts)), source_(std::move(source)) {}

  Transfer read(size_t block, const Memory& into, std::optional<Event> after) override {
    return source_->read({layouts()[block], into}, std::move(after));
  }

 private:
  std::shared_ptr<const Source> source_;
};

/// A store in this process's host memory. It holds either the blocks' only copies, or a cache in
/// front of a backing store.
class HostStore final : public BlockStore {
 public:
  /// `copies` holds each block's bytes, or empty memory for a block that is to come from `backing`.
  HostStore(BlockLayouts layouts, std::vector<Memory> copies,
            std::shared_ptr<BlockStore> backing = nullptr);

  /// Makes a cache with as many blocks as `budget` holds. The cache is filled once, because a model
  /// runs its blocks in a cycle, and an LRU cache would always miss.
  static std::shared_ptr<HostStore> cache(const std::shared_ptr<BlockStore>& backing,
                                          uint64_t budget, Location location);

  Transfer read(size_t block, const Memory& into, std::optional<Event> after) override;
  Transfer fetch(size_t block, const Memory& into, std::optional<Event> after) override;
  uint64_t host_bytes() const override;
  void close() override;

  const Memory& copy_of(size_t block) const { return copies_[block]; }
  /// Overwrites a block's copy with the start of `from`, once `after` has ended. If `parts` is not
  /// empty, only those regions are written.
  Transfer write(size_t block, const Memory& from, const std::optional<Event>& after,
                 std::span<const Region> parts = {});

 private:
  std::vector<Memory> copies_;
  std::vector<Plan> plans_;
  std::shared_ptr<BlockStore> backing_;
  Copier copier_;
};

}  // namespace towline
