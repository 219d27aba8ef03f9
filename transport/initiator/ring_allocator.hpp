#pragma once

#include <map>
#include <optional>

#include <towline/storage/memory/region.hpp>

namespace towline {

/// Shares out the offsets of a pinned ring, so that many small chunks can be under way at once.
/// One thread at a time.
class RingAllocator {
 public:
  /// The ring's last chunk is kept for what is urgent.
  enum class Area : uint8_t { kBulk, kReserve, kAll };

  /// The first gap there that holds `size` bytes.
  std::optional<Region> take(uint64_t size, Area area);
  void release(Region slot) { taken_.erase(slot); }
  bool has_bulk() const;

 private:
  std::map<Region, Area> taken_;
};

}  // namespace towline
