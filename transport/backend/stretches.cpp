#include <algorithm>
#include <map>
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

/// Moves `cursor` past one stretch of at most `most` bytes.
Stretch take_stretch(Plan::Cursor& cursor, uint64_t most, Affinity affinity) {
  Plan::Cursor at = cursor;
  uint64_t room = most;
  uint32_t pieces = 0;
  while (pieces < kStretchPieces) {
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
  return {std::exchange(cursor, at), most - room, pieces, affinity};
}

/// Covers the next `bytes` of the batch's plan with stretches.
void add_stretches(Batch& batch, Plan::Cursor& cursor, uint64_t bytes, Affinity affinity) {
  while (bytes > 0) {
    batch.stretches.push_back(
        take_stretch(cursor, std::min(bytes, Backlog::kSliceBytes), affinity));
    bytes -= batch.stretches.back().bytes;
  }
}

/// Cuts the batch's plan where either side enters another zone, and sorts the parts by affinity.
std::map<Affinity, Plan> split_by_affinity(const Batch& batch, ZoneCursor here, ZoneCursor there,
                                           const AffinityOf& affinity_of) {
  ZoneCursor& source = batch.reads() ? there : here;
  ZoneCursor& destination = batch.reads() ? here : there;
  std::map<Affinity, Plan> parts;
  std::map<std::pair<const PortCosts*, const PortCosts*>, Plan*> parts_by_zones;
  Plan* part = nullptr;
  for (Plan::Cursor cursor(batch.plan); !cursor.done();) {
    const Piece piece = cursor.piece();
    const bool source_moved = source.seek(piece.source);
    if (destination.seek(piece.destination) || source_moved || part == nullptr) {
      Plan*& known = parts_by_zones[{&here.costs(), &there.costs()}];
      if (known == nullptr) known = &parts[affinity_of(here.costs(), there.costs())];
      part = known;
    }
    part->add(
        cursor.take(std::min(cursor.bytes_before(Plan::Side::kSource, source.end()),
                             cursor.bytes_before(Plan::Side::kDestination, destination.end()))));
  }
  return parts;
}

}  // namespace

void assign_affinities(Batch& batch, std::span<const Zone> here, std::span<const Zone> there,
                       const AffinityOf& affinity_of) {
  batch.stretches.clear();
  if (here.size() == 1 && there.size() == 1) {
    batch.affinity = affinity_of(here[0].costs, there[0].costs);
  } else if (const auto parts =
                 split_by_affinity(batch, ZoneCursor(here), ZoneCursor(there), affinity_of);
             parts.size() == 1) {
    batch.affinity = parts.begin()->first;
  } else {
    // Pages that alternate between zones would otherwise make a slice each.
    batch.plan = {};
    for (const auto& [affinity, part] : parts) {
      batch.plan.reserve(part.runs().size());
      for (const Run& run : part.runs()) batch.plan.add(run);
    }
    Plan::Cursor cursor(batch.plan);
    for (const auto& [affinity, part] : parts)
      add_stretches(batch, cursor, part.nbytes(), affinity);
    return;
  }
  // The backlog cuts a plan of a few long pieces as cheaply by itself. Stretches for a plan of tiny
  // pieces could take more memory than its bytes do.
  constexpr uint64_t kMostStretchedPieces = uint64_t{1} << 24U;
  uint64_t pieces = 0;
  for (const Run& run : batch.plan.runs()) pieces += run.count;
  if (pieces <= kStretchPieces || pieces > kMostStretchedPieces) return;
  batch.stretches.reserve(pieces / kStretchPieces + 1);
  Plan::Cursor cursor(batch.plan);
  add_stretches(batch, cursor, batch.plan.nbytes(), batch.affinity);
}

}  // namespace towline
