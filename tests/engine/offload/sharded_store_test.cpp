#include "support/ranks.hpp"
#include "support/sharded_blocks.hpp"

namespace towline::test {
namespace {

class Shards : public RanksTest {};

TEST_P(Shards, EachRankHoldsItsShareAndRunsAtItsOwnPace) {
  const Event others_done;
  on_ranks(3, [&](const Group& group) {
    ShardedBlocks blocks(group, test_device());
    EXPECT_NEAR(blocks.store->host_bytes(), ShardedBlocks::kBytes / 3.0, 4 * kAlignment);
    EXPECT_LE(blocks.store->host_bytes(), ShardedStore::most_host_bytes(blocks.layouts, 3));
    // Rank 0 does nothing until rank 2 has finished, and no two run the same blocks.
    if (group.rank() == 0) others_done.wait();
    blocks.run(group.rank() == 1 ? std::vector<size_t>{3, 3, 1}
                                 : std::vector<size_t>{0, 1, 2, 3, 0, 2, size_t(group.rank())});
    if (group.rank() == 2) others_done.set();
    blocks.store->close();
  });
}

TEST_P(Shards, GatheredInStepWithTheGroupReserved) {
  on_ranks(3, [&](const Group& group) {
    ShardedBlocks blocks(group, test_device());
    blocks.store->gather_from_now_on([] {});
    EXPECT_ERROR(group.barrier(), InvalidArgumentError, "busy gathering");
    blocks.run({0, 1, 2, 3, 3, 1, 0, 1});
    if (group.rank() == 0) {
      EXPECT_TRUE(holds(blocks.store->pull(2), 1)) << "a read needs no other rank's help";
    }
    blocks.store->close();
    group.barrier();
  });
}

TEST_P(Shards, RanksThatGatherDifferentBlocksGetAnErrorAndNoMixture) {
  on_ranks(2, [&](const Group& group) {
    ShardedBlocks blocks(group, test_device());
    blocks.store->gather_from_now_on([] {});
    const Memory slot(Allocation::create(ShardedBlocks::kBytes, test_location()));
    // The ranks fetch different blocks, which have the same size.
    EXPECT_ERROR(blocks.store->fetch(2 * group.rank(), slot, {}).wait(), MismatchError,
                 "sends no tensor");
    EXPECT_ERROR(blocks.store->fetch(1, slot, {}).wait(), MismatchError, "");
    blocks.store->close();
  });
}

TEST_P(Shards, RanksWithDifferentWeightsAreRefused) {
  on_ranks(2, [&](const Group& group) {
    EXPECT_ERROR(ShardedBlocks(group, test_device(), 1 + group.rank()), MismatchError,
                 "block 't0' has the checksum");
  });
}

TEST_P(Shards, ARankThatHasGoneIsAnErrorAndACacheOutlivesIt) {
  const Event cached;
  const Event gone;
  on_ranks(2, [&](const Group& group) {
    const ShardedBlocks blocks(group, test_device());
    if (group.rank() == 1) {
      cached.wait();
      group.close();
      gone.set();
      return;
    }
    const auto cache = HostStore::cache(blocks.store, blocks.layouts[0]->nbytes(), {});
    cached.set();
    gone.wait();
    EXPECT_TRUE(holds(cache->pull(2, test_location()), 1));
    EXPECT_ERROR(cache->pull(1, test_location()), Error, "from rank 1");
  });
}

ON_EVERY_BACKEND(Shards);
ON_DEVICES(Shards, "shm_simulated", "tcp_simulated", "tcp_standin");

}  // namespace
}  // namespace towline::test
