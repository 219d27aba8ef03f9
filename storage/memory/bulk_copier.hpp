#pragma once

#include <cstddef>
#include <cstdint>

#include <towline/common/units.hpp>

namespace towline {

/// Copies the pieces of one transfer, in place of `memcpy`. If the whole transfer is too large to
/// stay in the cache, it uses non-temporal stores, which avoid reading the destination first.
/// `memcpy` itself does that only for one huge piece.
///
/// The shm backend's `PeerProcess` makes one for each slice, on the thread that copies the slice.
/// Other threads may be told of the bytes only after it has been destroyed, since the destructor
/// fences the stores.
class BulkCopier {
 public:
  static constexpr uint64_t kLeastPastCache = 64 * kMiB;

  explicit BulkCopier(uint64_t whole) : past_cache_(whole >= kLeastPastCache) {}
  BulkCopier(const BulkCopier&) = delete;
  BulkCopier& operator=(const BulkCopier&) = delete;
  ~BulkCopier();

  void copy(std::byte* to, const std::byte* from, uint64_t size) const;

 private:
  const bool past_cache_;
};

}  // namespace towline
