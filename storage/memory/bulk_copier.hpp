#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <towline/common/units.hpp>

namespace towline {

/// Copies the pieces of one transfer, in place of `memcpy`. If the whole transfer is too large to
/// stay in the cache, it uses non-temporal stores, which avoid reading the destination first.
/// `memcpy` itself does that only for one huge piece. It then also runs a little behind its caller,
/// so that it can prefetch the coming pieces, wherever they lie.
///
/// The shm backend's `PeerProcess` makes one for each slice, on the thread that copies the slice.
class BulkCopier {
 public:
  static constexpr uint64_t kLeastPastCache = 64 * kMiB;

  explicit BulkCopier(uint64_t whole) : past_cache_(whole >= kLeastPastCache) {}
  BulkCopier(const BulkCopier&) = delete;
  BulkCopier& operator=(const BulkCopier&) = delete;

  /// Copies a piece, now or by the time that `finish` returns.
  void copy(std::byte* to, const std::byte* from, uint64_t size);
  /// Copies what is left and fences the stores. Other threads may be told of the bytes only then.
  void finish();

 private:
  static constexpr uint64_t kLine = 64;
  static constexpr uint64_t kBlock = 4 * kKiB;

  /// A block is up to `kBlock` bytes of one piece, in whole lines of the destination.
  struct Block {
    std::byte* to;
    const std::byte* from;
    uint64_t size;
  };
  using Round = std::array<Block, 4>;

  /// Copies `prefetched_` while it prefetches `next_`, which then takes its place.
  void copy_round();

  const bool past_cache_;
  Round prefetched_{};
  Round next_{};
  size_t queued_ = 0;  ///< The number of blocks in `next_`.
};

}  // namespace towline
