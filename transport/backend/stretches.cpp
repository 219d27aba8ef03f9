#include <algorithm>
#include <utility>

#include <towline/transport/backend/backlog.hpp>
#include <towline/transport/backend/stretches.hpp>

namespace towline {
namespace {

/// Follows the zone that holds an offset, which is usually the one that held the last.
class ZoneCursor {
 public:
  explicit ZoneCursor(std::span<const Zone> zones) : zones_(zones) {}

  /// Moves to the zone that holds `offset`. Returns true if that is another zone.
  bool seek(uint64_t offset) {
    if (offset >= start_ && offset < end_) return false;
    zone_ = std::ranges::upper_bound(zones_, offset, {}, &Zone::end);
    start_ = zone_ == zones_.begin() ? 0 : std::prev(zone_)->end;
    end_ = zone_->end;
    return true;
  }

  uint64_t end() const { return end_; }
  const PortCosts& costs() const { return zone_->costs; }

 private:
  std::span<const Zone> zones_;
  std::span<const Zone>::iterator zone_;
  uint64_t start_ = 0;
  uint64_t end_ = 0;
};

/// Moves `cursor` past one stretch of a plan that lies in one zone on each side.
Stretch take_stretch(Plan::Cursor& cursor, Affinity affinity) {
  Plan::Cursor at = cursor;
  uint64_t room = Backlog::kSliceBytes;
  uint32_t pieces = 0;
  while (pieces < kStretchPieces && !at.done()) {
    ++pieces;
    const uint64_t size = at.piece().size;
    // The last piece has a branch of its own, so that the compiler knows the others to be whole.
    if (size >= room) {
      at.advance(std::exchange(room, 0));
      break;
    }
    at.advance(size);
    room -= size;
  }
  return {std::exchange(cursor, at), Backlog::kSliceBytes - room, pieces, affinity};
}

void stretch_across_zones(Batch& batch, ZoneCursor here, ZoneCursor there,
                          const AffinityOf& affinity_of) {
  ZoneCursor& source = batch.reads() ? there : here;
  ZoneCursor& destination = batch.reads() ? here : there;
  Affinity affinity = Affinity::kAnyRail;
  Stretch* last = nullptr;
  for (Plan::Cursor cursor(batch.plan); !cursor.done();) {
    const Piece piece = cursor.piece();
    const bool source_moved = source.seek(piece.source);
    if (destination.seek(piece.destination) || source_moved) {
      affinity = affinity_of(here.costs(), there.costs());
    }
    if (last == nullptr || last->affinity != affinity || last->pieces == kStretchPieces ||
        last->bytes == Backlog::kSliceBytes) {
      last = &batch.stretches.emplace_back(cursor, 0, 0, affinity);
    }
    const uint64_t size =
        std::min({piece.size, Backlog::kSliceBytes - last->bytes, source.end() - piece.source,
                  destination.end() - piece.destination});
    last->bytes += size;
    ++last->pieces;
    cursor.advance(size);
  }
}

}  // namespace

void assign_affinities(Batch& batch, std::span<const Zone> here, std::span<const Zone> there,
                       const AffinityOf& affinity_of) {
  batch.stretches.clear();
  if (here.size() > 1 || there.size() > 1) {
    stretch_across_zones(batch, ZoneCursor(here), ZoneCursor(there), affinity_of);
    return;
  }
  batch.affinity = affinity_of(here[0].costs, there[0].costs);
  // The backlog cuts a plan of a few long pieces as cheaply by itself. Stretches for a plan of tiny
  // pieces could take more memory than its bytes do.
  constexpr uint64_t kMostStretchedPieces = uint64_t{1} << 24U;
  uint64_t pieces = 0;
  for (const Run& run : batch.plan.runs()) pieces += run.count;
  if (pieces <= kStretchPieces || pieces > kMostStretchedPieces) return;
  batch.stretches.reserve(pieces / kStretchPieces + 1);
  for (Plan::Cursor cursor(batch.plan); !cursor.done();) {
    batch.stretches.push_back(take_stretch(cursor, batch.affinity));
  }
}

}  // namespace towline
