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

/// Hands out parts of a few long-lived allocations, which so stay registered, mapped and paged in.
/// Any thread may use it.
class SlabAllocator {
 public:
  /// Makes a slab of at least that many bytes, or throws.
  using MakeSlab = std::function<std::shared_ptr<Slab>(uint64_t)>;

  explicit SlabAllocator(MakeSlab make_slab) : make_slab_(std::move(make_slab)) {}

  /// It is free again when it is dropped, which may be after the heap is. Before the heap grows, it
  /// lets go of the slabs that are wholly free.
  std::shared_ptr<const SlabBlock> allocate(uint64_t size);

  /// The bytes of those slabs, and letting go of them now.
  uint64_t idle();
  void trim();

 private:
  class FreeList;

  const MakeSlab make_slab_;
  /// Held through `take`, so that threads which find no room together add one slab.
  std::mutex allocating_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<FreeList>> lists_;
};

}  // namespace towline::pooling
