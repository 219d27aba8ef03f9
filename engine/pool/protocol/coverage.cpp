#include <algorithm>

#include <towline/engine/pool/protocol/coverage.hpp>
#include <towline/engine/pool/protocol/extent_map.hpp>

namespace towline::pooling {
namespace {

VersionRecord part_on(const VersionRecord& record, std::span<const NodeRecord> nodes,
                      bool with_leaving) {
  std::set<NodeId> counted;
  for (const NodeRecord& node : nodes) {
    if (with_leaving || !node.leaving) counted.insert(node.id);
  }
  return record.where([&](const VersionRecord::Share& share) {
    return !share.damaged && counted.contains(share.node);
  });
}

}  // namespace

std::vector<CoverageSegment> segments_of(const VersionRecord& record, Arc arc) {
  const uint32_t places = record.whole().count;
  std::set<uint32_t> cuts{0, places, arc.first, (arc.first + arc.count) % places};
  for (const VersionRecord::Share& share : record.shares) {
    cuts.insert({share.arc.first, (share.arc.first + share.arc.count) % places});
  }
  std::vector<CoverageSegment> segments;
  for (auto cut = cuts.begin(); *cut < places; ++cut) {
    if (!arc_contains(record, arc, *cut)) continue;
    CoverageSegment& segment = segments.emplace_back();
    segment.arc = {*cut, *std::next(cut) - *cut};
    for (const VersionRecord::Share& share : record.shares) {
      if (arc_contains(record, share.arc, *cut)) segment.holders.insert(share.node);
    }
  }
  return segments;
}

uint64_t fewest_copies(const VersionRecord& record, Arc arc, std::optional<NodeId> beside) {
  uint64_t fewest = UINT64_MAX;
  for (const CoverageSegment& segment : segments_of(record, arc)) {
    if (beside && segment.holders.contains(*beside)) continue;
    fewest = std::min<uint64_t>(fewest, segment.holders.size());
  }
  return fewest;
}

VersionRecord live_part(const VersionRecord& record, std::span<const NodeRecord> nodes) {
  return part_on(record, nodes, true);
}

VersionRecord staying_part(const VersionRecord& record, std::span<const NodeRecord> nodes) {
  return part_on(record, nodes, false);
}

ShareRole role_of(const VersionRecord& record, NodeId node, Arc arc) {
  if (record.adopted) return ShareRole::kReplica;
  VersionRecord earlier = record;
  const auto self = std::ranges::find_if(earlier.shares, [&](const VersionRecord::Share& share) {
    return share.node == node && share.arc == arc;
  });
  earlier.shares.erase(self, earlier.shares.end());
  const uint64_t copies = fewest_copies(earlier, arc, node);
  if (copies < record.info.replicas) return ShareRole::kReplica;
  return copies < record.wanted_copies() ? ShareRole::kSpare : ShareRole::kSurplus;
}

}  // namespace towline::pooling
