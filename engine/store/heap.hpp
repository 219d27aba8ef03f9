#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include <towline/storage/memory/memory.hpp>

namespace towline::pooling {

/// Hands out parts of a few long-lived allocations, which so stay registered, mapped and paged in.
/// Any thread may use it.
class Heap {
 public:
  /// What a heap grows by. Its owner may derive from it.
  struct Slab {
    virtual ~Slab() = default;

    Memory memory;
  };

  /// It starts on a multiple of `kAlignment`, and holds what its last user left there.
  struct Block {
    std::shared_ptr<Slab> slab;
    Region region;
  };

  /// Makes a slab of at least that many bytes, or throws.
  using Grow = std::function<std::shared_ptr<Slab>(uint64_t)>;

  explicit Heap(Grow grow) : grow_(std::move(grow)) {}

  /// It is free again when it is dropped, which may be after the heap is. Before the heap grows, it
  /// lets go of the slabs that are wholly free.
  std::shared_ptr<const Block> take(uint64_t size);

  /// The bytes of those slabs, and letting go of them now.
  uint64_t idle();
  void trim();

 private:
  class FreeList;

  const Grow grow_;
  /// Held through `take`, so that threads which find no room together add one slab.
  std::mutex taking_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<FreeList>> lists_;
};

}  // namespace towline::pooling
