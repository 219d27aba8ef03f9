#pragma once

#include <map>
#include <optional>

#include <towline/storage/memory/region.hpp>

namespace towline {

/// Allocates slots in a pinned ring, so that many small chunks can be under way at once. Staging
/// owns one, and uses it only on the device thread. It has no lock.
class RingAllocator {
 public:
  /// The part of the ring that a slot may come from. The last chunk is the reserve, which is kept
  /// for urgent transfers.
  enum class RingArea : uint8_t { kBulk, kReserve, kAll };

  /// Returns the first free range of `area` that holds `size` bytes, or nothing if there is none.
  std::optional<Region> take(uint64_t size, RingArea area);
  void release(Region slot) { taken_.erase(slot); }
  bool has_bulk() const;

 private:
  std::map<Region, RingArea> taken_;
};

}  // namespace towline
