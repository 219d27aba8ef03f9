#include <towline/storage/memory/pinned_ring.hpp>
#include <towline/transport/staging/slots.hpp>

namespace towline {

std::optional<Region> Slots::take(uint64_t size, bool urgent) {
  // It also bounds how many there are to search.
  constexpr uint64_t kSpacing = 64 * kKiB;
  Region slot{0, size};
  for (const Region& taken : taken_) {
    if (slot.end() <= taken.start) break;
    slot.start = align_up(taken.end(), kSpacing);
  }
  if (slot.end() > kRingBytes - (urgent ? 0 : kChunkBytes)) return std::nullopt;
  taken_.insert(slot);
  return slot;
}

}  // namespace towline
