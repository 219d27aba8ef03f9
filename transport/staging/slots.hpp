#pragma once

#include <optional>
#include <set>

#include <towline/storage/memory/region.hpp>

namespace towline {

/// Shares out the offsets of a pinned ring, so that many small chunks can be under way at once.
/// One thread at a time.
class Slots {
 public:
  /// The first gap that holds `size` bytes. The ring's last chunk is kept for what is urgent.
  std::optional<Region> take(uint64_t size, bool urgent);
  void give_back(Region slot) { taken_.erase(slot); }

 private:
  std::set<Region> taken_;
};

}  // namespace towline
