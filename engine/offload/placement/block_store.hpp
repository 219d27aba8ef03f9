#pragma once

#include <towline/engine/source.hpp>

namespace towline {

/// Each block's packed layout, or null for one that is not streamed.
using BlockLayouts = std::vector<std::shared_ptr<const Layout>>;

/// Where blocks are kept while they are not running. One thread at a time.
class BlockStore {
 public:
  explicit BlockStore(BlockLayouts layouts) : layouts_(std::move(layouts)) {}
  BlockStore(const BlockStore&) = delete;
  BlockStore& operator=(const BlockStore&) = delete;
  virtual ~BlockStore() = default;

  const BlockLayouts& layouts() const { return layouts_; }

  /// Fills the start of `into` with a block, once `after` has ended.
  virtual Transfer read(size_t block, const Memory& into, std::optional<Event> after) = 0;
  /// A `read` that is part of the schedule, which every rank of a collective store must share.
  virtual Transfer fetch(size_t block, const Memory& into, std::optional<Event> after) {
    return read(block, into, std::move(after));
  }
  /// How much of this process's host memory holds blocks.
  virtual uint64_t host_bytes() const { return 0; }
  /// Returns once no other rank needs this store. Call it when no fetch is under way.
  virtual void close() {}

  /// A block, in a new allocation.
  TensorSet pull(size_t block, Location location = {});

 private:
  const BlockLayouts layouts_;
};

/// Blocks that are read from a source each time.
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

/// Blocks in this process's host memory: their only copies, or a cache in front of another store.
class HostStore final : public BlockStore {
 public:
  /// `copies` has each block's bytes, or none for a block that is to come from `backing`.
  HostStore(BlockLayouts layouts, std::vector<Memory> copies,
            std::shared_ptr<BlockStore> backing = nullptr);

  /// Copies as many of the blocks as `budget` holds. They stay for good, since a pass takes all in
  /// turn, and so would find none in a cache of the latest.
  static std::shared_ptr<HostStore> cache(const std::shared_ptr<BlockStore>& backing,
                                          uint64_t budget, Location location);

  Transfer read(size_t block, const Memory& into, std::optional<Event> after) override;
  Transfer fetch(size_t block, const Memory& into, std::optional<Event> after) override;
  uint64_t host_bytes() const override;
  void close() override;

  const Memory& copy_of(size_t block) const { return copies_[block]; }
  /// Replaces a block's copy with the start of `from`, once `after` has ended. If there are any
  /// `parts`, it replaces only those.
  Transfer write(size_t block, const Memory& from, const std::optional<Event>& after,
                 std::span<const Region> parts = {});

 private:
  std::vector<Memory> copies_;
  std::vector<Plan> plans_;
  std::shared_ptr<BlockStore> backing_;
  Copier copier_;
};

}  // namespace towline
