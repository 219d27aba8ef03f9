#include <algorithm>

#include <towline/storage/memory/pinned_ring.hpp>
#include <towline/transport/initiator/ring_allocator.hpp>

namespace towline {

std::optional<Region> RingAllocator::take(uint64_t size, RingArea area) {
  // Slots start at multiples of this, which also bounds how many there are to search.
  constexpr uint64_t kSpacing = 64 * kKiB;
  constexpr uint64_t kBulkBytes = kRingBytes - kChunkBytes;
  Region slot{area == RingArea::kReserve ? kBulkBytes : 0, size};
  for (const auto& [taken, whose] : taken_) {
    if (slot.overlaps(taken)) slot.start = align_up(taken.end(), kSpacing);
  }
  if (slot.end() > (area == RingArea::kBulk ? kBulkBytes : kRingBytes)) return std::nullopt;
  taken_.emplace(slot, area);
  return slot;
}

bool RingAllocator::has_bulk() const {
  return std::ranges::any_of(taken_,
                             [](const auto& each) { return each.second == RingArea::kBulk; });
}

}  // namespace towline
