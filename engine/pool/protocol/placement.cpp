#include <algorithm>
#include <map>
#include <queue>

#include <towline/engine/pool/protocol/coverage.hpp>
#include <towline/engine/pool/protocol/extent_map.hpp>
#include <towline/engine/pool/protocol/placement.hpp>

namespace towline::pooling {
namespace {

void check_node_count(const VersionRecord& draft, std::span<const NodeCapacity> candidates) {
  const VersionInfo& info = draft.info;
  const uint64_t able = std::ranges::count_if(candidates, [&](const NodeCapacity& each) {
    return !info.durable || each.node.disk_capacity > 0;
  });
  if (info.replicas <= able) return;
  throw ResourceError(
      quote(info.name), " needs ", info.replicas, info.replicas == 1 ? " node" : " nodes",
      info.durable ? " with a data folder" : "", ", one for each replica, and the pool has ", able,
      " that can be reached and are not draining (",
      able < candidates.size() ? "give the nodes a --data-dir)"
                               : "start more with `towline serve --join`)");
}

[[noreturn]] void throw_full(const VersionRecord& draft, std::span<const NodeCapacity> candidates) {
  const VersionInfo& info = draft.info;
  uint64_t free = 0;
  uint64_t capacity = 0;
  for (const NodeCapacity& node : candidates) {
    free += node.room_for(draft).available();
    capacity += node.room_for(draft).capacity;
  }
  throw ResourceError(
      info.durable ? "the pool's disks are full: " : "the pool is full: ", quote(info.name),
      " needs ", format_bytes(info.nbytes),
      info.replicas == 1 ? ""
                         : text(" for each of ", info.replicas, " replicas, on different nodes"),
      ", and ", format_bytes(free), " of ", format_bytes(capacity),
      " are free (remove old versions, ",
      info.durable ? "free some disk space, raise --disk-capacity, " : "", "or add a node)");
}

/// Returns how many places from the start of `arc` fit in `bytes`.
uint32_t places_within(const VersionRecord& record, Arc arc, uint64_t bytes) {
  if (share_size(record, arc) <= bytes) return arc.count;
  return static_cast<uint32_t>(bytes / record.extent_size);
}

double fullness(const QuotaUsage& room) {
  return static_cast<double>(room.used) / static_cast<double>(room.capacity);
}

std::vector<VersionRecord::Share> merge_adjacent(std::vector<VersionRecord::Share> shares) {
  std::ranges::sort(shares, {}, [](const VersionRecord::Share& share) {
    return std::pair(share.node, share.arc);
  });
  std::vector<VersionRecord::Share> joined;
  for (VersionRecord::Share& share : shares) {
    if (!joined.empty() && joined.back().node == share.node &&
        joined.back().arc.first + joined.back().arc.count == share.arc.first) {
      joined.back().arc.count += share.arc.count;
    } else {
      joined.push_back(std::move(share));
    }
  }
  return joined;
}

/// `fair` is a node's part of the pool's bytes by capacity, and `excess` is what it holds beyond
/// that.
struct NodeBalance {
  double excess = 0;
  double fair = 0;
};

std::map<NodeId, NodeBalance> balances_of(std::span<const VersionRecord> records,
                                          std::span<const NodeRecord> nodes) {
  std::map<NodeId, NodeBalance> balances;
  double total = 0;
  for (const VersionRecord& record : records) {
    for (const VersionRecord::Share& share : record.shares) {
      const auto size = static_cast<double>(share_size(record, share.arc));
      balances[share.node].excess += size;
      total += size;
    }
  }
  double capacity = 1;
  for (const NodeRecord& node : nodes) capacity += static_cast<double>(node.capacity);
  for (const NodeRecord& node : nodes) {
    NodeBalance& balance = balances[node.id];
    balance.fair = total * static_cast<double>(node.capacity) / capacity;
    balance.excess -= balance.fair;
  }
  return balances;
}

/// Returns how many places of `arc` to move for about `amount` bytes. A share is cut only if at
/// least a sixteenth of it moves, because its node has to copy the rest.
uint32_t places_to_move(const VersionRecord& record, Arc arc, double amount) {
  if (static_cast<double>(share_size(record, arc)) <= 1.25 * amount) return arc.count;
  const uint32_t count = places_within(record, arc, static_cast<uint64_t>(amount));
  return count >= arc.count / 16 ? count : 0;
}

}  // namespace

void assign_shares(VersionRecord& draft, std::span<const NodeCapacity> candidates) {
  check_node_count(draft, candidates);
  std::vector<uint32_t> counts(candidates.size());
  // Each extent goes to the node with the highest claim, as seats do by Sainte-Laguë's method.
  std::priority_queue<std::tuple<uint64_t, uint64_t, size_t>> claims;
  const auto claim = [&](size_t index) {
    if (draft.info.durable && candidates[index].node.disk_capacity == 0) return;
    const QuotaUsage& room = candidates[index].room_for(draft);
    if (counts[index] < places_within(draft, draft.whole(), room.available())) {
      claims.emplace(room.capacity / (2 * counts[index] + 1), room.available(), index);
    }
  };
  for (size_t index = 0; index < candidates.size(); ++index) claim(index);
  uint64_t left = draft.extents() * draft.info.replicas;
  for (; left > 0 && !claims.empty(); --left) {
    const size_t winner = std::get<2>(claims.top());
    claims.pop();
    ++counts[winner];
    claim(winner);
  }
  if (left > 0) throw_full(draft, candidates);
  // The arcs lie end to end, and go round the circle once for each replica. No arc is longer than
  // one lap, so the copies of a place are on different nodes.
  draft.shares.clear();
  uint32_t start = 0;
  for (size_t index = 0; index < candidates.size(); ++index) {
    if (counts[index] == 0) continue;
    const NodeRecord& node = candidates[index].node;
    draft.shares.push_back({node.id, node.address, {start, counts[index]}, draft.info.durable});
    start = (start + counts[index]) % draft.whole().count;
  }
}

std::vector<VersionRecord::Share> plan_copies(VersionRecord& held, Arc arc, uint64_t copies,
                                              std::span<NodeCapacity> candidates, bool displaces) {
  // A long arc is cut, so that several nodes share it.
  const auto longest = static_cast<uint32_t>(held.extents() / (2 * candidates.size() + 1) + 1);
  const auto fitting = [&](const NodeCapacity& node, Arc wanted) -> uint32_t {
    const QuotaUsage& room = node.room_for(held);
    if (room.capacity == 0) return 0;
    return places_within(held, wanted, displaces ? room.available() : room.free());
  };
  std::vector<VersionRecord::Share> planned;
  const auto add_copy = [&](const CoverageSegment& segment) {
    for (Arc rest = segment.arc; rest.count > 0;) {
      Arc part{rest.first, std::min(rest.count, longest)};
      NodeCapacity* best = nullptr;
      for (NodeCapacity& node : candidates) {
        if (segment.holders.contains(node.node.id) || fitting(node, part) == 0) continue;
        if (best == nullptr || fullness(node.room_for(held)) < fullness(best->room_for(held))) {
          best = &node;
        }
      }
      if (best == nullptr) return;
      part.count = fitting(*best, part);
      best->room_for(held).used += share_size(held, part);
      held.shares.push_back(planned.emplace_back(best->node.id, best->node.address, part));
      rest = {rest.first + part.count, rest.count - part.count};
    }
  };
  for (uint64_t copy = 0; copy < copies; ++copy) {
    for (const CoverageSegment& segment : segments_of(held, arc)) {
      if (segment.holders.size() == copy) add_copy(segment);
    }
  }
  return merge_adjacent(std::move(planned));
}

std::vector<ShareMove> plan_moves(std::span<const VersionRecord> records,
                                  std::span<const NodeRecord> nodes, NodeCapacity joiner,
                                  uint64_t joined) {
  std::map<NodeId, NodeBalance> balances = balances_of(records, nodes);
  NodeBalance& own = balances[joiner.node.id];
  std::vector<ShareMove> moves;
  if (-own.excess < own.fair / 4) return moves;
  for (size_t version = 0; version < records.size(); ++version) {
    const VersionRecord& record = records[version];
    if (record.adopted || record.published >= joined) continue;
    QuotaUsage& room = joiner.room_for(record);
    VersionRecord taken = record.where(
        [&](const VersionRecord::Share& share) { return share.node == joiner.node.id; });
    for (const VersionRecord::Share& share : record.shares) {
      NodeBalance& donor = balances[share.node];
      if (own.excess >= 0 || donor.excess <= 0 || room.capacity == 0) continue;
      // In a large pool each donor has little excess, so a few give more than that.
      const double amount = std::min(-own.excess, std::max(donor.excess, donor.fair / 8));
      const Arc arc{share.arc.first, places_to_move(record, share.arc, amount)};
      if (arc.count == 0 || share_size(record, arc) > room.free()) continue;
      const auto is_new = [](const CoverageSegment& segment) { return segment.holders.empty(); };
      if (!std::ranges::all_of(segments_of(taken, arc), is_new)) continue;
      moves.push_back({version, share, arc});
      taken.shares.push_back({joiner.node.id, {}, arc});
      const uint64_t size = share_size(record, arc);
      room.used += size;
      own.excess += static_cast<double>(size);
      donor.excess -= static_cast<double>(size);
    }
  }
  return moves;
}

}  // namespace towline::pooling
