#pragma once

#include <cstddef>
#include <cstdint>

#include <towline/common/units.hpp>

namespace towline {

/// `memcpy` for the pieces of one transfer. If the whole is too large to stay in the cache, they
/// are written past it, which spares reading the destination first. `memcpy` itself does that only
/// for one huge piece. Other threads may be told of the bytes once this has been destroyed.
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
