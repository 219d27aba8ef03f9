// These tests check which nodes get which extents: at a publish, in a repair, and when a node
// joins.

#include <random>

#include <towline/engine/pool/protocol/coverage.hpp>
#include <towline/engine/pool/protocol/extent_map.hpp>
#include <towline/engine/pool/protocol/placement.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

using pooling::NodeCapacity;
using pooling::ShareRole;
using pooling::VersionRecord;

NodeCapacity candidate(uint64_t id, uint64_t capacity) {
  return {{pooling::NodeId{id}, text("node", id), {}, capacity}, {{capacity}, {}}};
}

VersionRecord placed(uint64_t size, uint64_t replicas, std::span<const NodeCapacity> candidates) {
  const Layout layout({{"w", View::contiguous({}, {static_cast<int64_t>(size)})}});
  VersionRecord record = VersionRecord::draft("w", layout, "", replicas);
  assign_shares(record, candidates);
  return record;
}

/// Returns the fewest nodes that hold any extent, counted one extent at a time.
uint64_t counted_copies(const VersionRecord& record) {
  const pooling::ExtentMap extent_map(record);
  uint64_t fewest = UINT64_MAX;
  for (uint64_t extent = 0; extent < record.extents(); ++extent) {
    std::set<pooling::NodeId> nodes;
    for (const auto replica : extent_map.replicas_of(extent))
      nodes.insert(record.shares[replica.share].node);
    fewest = std::min<uint64_t>(fewest, nodes.size());
  }
  return fewest;
}

uint64_t bytes_held(const VersionRecord& record) {
  uint64_t held = 0;
  for (const VersionRecord::Share& share : record.shares) held += share_size(record, share.arc);
  return held;
}

TEST(Placements, EachExtentIsOnDifferentNodesAndEachSlotIsUsedOnce) {
  std::mt19937_64 dice(1);
  for (int round = 0; round < 200; ++round) {
    const uint64_t size = dice() % (40 * kMiB);
    std::vector<NodeCapacity> candidates;
    for (uint64_t id = 1 + dice() % 9; id > 0; --id)
      candidates.push_back(candidate(id, size + dice() % (400 * kMiB)));
    const VersionRecord record =
        VersionRecord::parse(placed(size, 1 + dice() % candidates.size(), candidates).serialize());
    const pooling::ExtentMap extent_map(record);
    std::vector<std::vector<uint32_t>> slots(record.shares.size());
    for (uint32_t extent = 0; extent < record.extents(); ++extent) {
      for (const auto [share, slot] : extent_map.replicas_of(extent)) {
        ASSERT_EQ(slot, slots[share].size());
        slots[share].push_back(extent);
      }
    }
    for (size_t share = 0; share < slots.size(); ++share) {
      ASSERT_EQ(slots[share], extents_on(record, record.shares[share].arc));
      ASSERT_EQ(role_of(record, record.shares[share].node, record.shares[share].arc),
                ShareRole::kReplica);
    }
    ASSERT_EQ(counted_copies(record), record.info.replicas);
    ASSERT_EQ(bytes_held(record), size * record.info.replicas);
  }
}

TEST(Placements, RepairsRestoreEachCopyOnceAndTheRecordStaysSmall) {
  std::mt19937_64 dice(2);
  std::vector<NodeCapacity> candidates(5);
  for (uint64_t id = 0; id < 5; ++id) candidates[id] = candidate(id, kGiB);
  VersionRecord record = placed(50 * kMiB + 1, 2, candidates);
  for (uint64_t newcomer = 5; newcomer < 300; ++newcomer) {
    NodeCapacity& lost = candidates[dice() % candidates.size()];
    record =
        record.where([&](const VersionRecord::Share& share) { return share.node != lost.node.id; });
    ASSERT_EQ(fewest_copies(record, record.whole()), counted_copies(record));
    lost = candidate(newcomer, kGiB);
    VersionRecord planned = record;
    for (const auto& share : plan_copies(planned, record.whole(), 2, candidates, true))
      record.shares.push_back(share);
    ASSERT_EQ(counted_copies(record), 2);
    ASSERT_EQ(bytes_held(record), 2 * record.info.nbytes);
    ASSERT_LT(record.shares.size(), 40);
  }
}

TEST(Placements, OnlyAReplicaTakesReclaimableRoom) {
  std::vector candidates{candidate(1, 10 * kMiB), candidate(2, 0)};
  VersionRecord record = placed(8 * kMiB, 1, candidates);
  candidates[1].load.memory = {10 * kMiB, 10 * kMiB, 8 * kMiB};
  EXPECT_THAT(plan_copies(record, record.whole(), 2, candidates, false), ::testing::IsEmpty());
  EXPECT_EQ(plan_copies(record, record.whole(), 2, candidates, true).size(), 1);
}

TEST(Placements, ALaterShareIsSpareOrSurplus) {
  VersionRecord record = placed(kMiB, 1, std::vector{candidate(1, kGiB)});
  record.spare_copy = true;
  record.shares.push_back({pooling::NodeId{2}, "b", record.whole()});
  EXPECT_EQ(role_of(record, pooling::NodeId{2}, record.whole()), ShareRole::kSpare);
  EXPECT_EQ(role_of(record, pooling::NodeId{3}, {1, 2}), ShareRole::kSurplus);
  record.shares[0].arc.count -= 1;
  EXPECT_EQ(role_of(record, pooling::NodeId{2}, record.whole()), ShareRole::kReplica);
}

TEST(Placements, ANodeThatJoinsTakesAboutItsPart) {
  for (const uint64_t count : {1, 2, 40}) {
    std::vector<NodeCapacity> candidates;
    std::vector<pooling::NodeRecord> nodes;
    nodes.reserve(count + 1);
    for (uint64_t id = 0; id < count; ++id)
      nodes.push_back(candidates.emplace_back(candidate(id, 8 * kGiB)).node);
    const std::vector records{placed(4 * kGiB, 1, candidates)};
    const NodeCapacity joiner = candidate(count, 8 * kGiB);
    nodes.push_back(joiner.node);
    EXPECT_THAT(plan_moves(records, nodes, joiner, records[0].published), ::testing::IsEmpty());
    uint64_t moved = 0;
    for (const auto& move : plan_moves(records, nodes, joiner, UINT64_MAX))
      moved += share_size(records[0], move.arc);
    EXPECT_NEAR(static_cast<double>(moved * (count + 1)) / (4.0 * kGiB), 1, 0.1) << count;
  }
}

}  // namespace
}  // namespace towline::test
