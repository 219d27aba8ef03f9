#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include <towline/storage/memory/memory.hpp>

namespace towline::pooling {

/// One long-lived allocation, which an allocator cuts into blocks. Its maker may derive from it.
struct Slab {
  virtual ~Slab() = default;

  Memory memory;
};

/// A part of a slab. It starts on a multiple of `kAlignment`, and holds what its last user left.
struct SlabBlock {
  std::shared_ptr<Slab> slab;
  Region region;
};

/// Cuts blocks out of a few long-lived slabs, so that their memory stays registered, mapped and
/// paged in. `StoreServer` keeps values in the blocks, and `Store` keeps its batches in them. Any
/// thread may use it.
class SlabAllocator {
 public:
  /// Makes a slab of at least that many bytes, or throws.
  using MakeSlab = std::function<std::shared_ptr<Slab>(uint64_t)>;

  explicit SlabAllocator(MakeSlab make_slab) : make_slab_(std::move(make_slab)) {}

  /// Returns a block, which becomes free when it is dropped and may outlive the allocator. If no
  /// slab has room, the wholly free slabs are released before a new one is made.
  std::shared_ptr<const SlabBlock> allocate(uint64_t size);

  /// Returns the total size of the slabs that are wholly free.
  uint64_t idle();
  /// Releases the slabs that are wholly free.
  void trim();

 private:
  class FreeList;

  const MakeSlab make_slab_;
  /// `allocate` holds this throughout, so that threads which find no room together add only one
  /// slab.
  std::mutex allocating_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<FreeList>> lists_;
};

}  // namespace towline::pooling
