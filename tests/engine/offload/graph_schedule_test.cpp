// These tests capture the slots' copies in graphs and replay them, and check that blocks keep their
// addresses. A block's compute copies its slot out.

#include <towline/engine/offload/schedule/slot_ring.hpp>

#include "simulated/graph.hpp"
#include "support/backend_test.hpp"
#include "support/blocks.hpp"

namespace towline::test {
namespace {

TEST(SlotAddresses, EachBlockKeepsItsOwnInTheListedOrder) {
  for (size_t blocks = 1; blocks <= 9; ++blocks) {
    for (size_t slots = 1; slots <= 4; ++slots) {
      const BlockLayouts layouts = block_each(packed(std::vector<int64_t>(blocks, 100)).layout());
      SlotRing ring(home_of(layouts, {}), slots);
      ring.prefetch();
      std::vector<const std::byte*> addresses;
      for (size_t step = 0; step < 5 * blocks; ++step) {
        addresses.push_back(ring.acquire({step % blocks}).spans()[0].data);
        ring.release();
        ASSERT_EQ(addresses[step], addresses[step % blocks]) << blocks << " in " << slots;
      }
    }
  }
}

/// Seven blocks, of which 0, 3 and 4 are resident. The parameter is the number of slots.
class Replays : public SimulatedTest, public ::testing::WithParamInterface<size_t> {
 protected:
  void SetUp() override {
    SimulatedTest::SetUp();
    layouts_ = block_each(packed({1, 300'000, 8, 1, 1, 500'001, 40'000}).layout());
    std::vector<Memory> copies(layouts_.size());
    for (const size_t resident : {0, 3, 4}) layouts_[resident] = nullptr;
    for (const size_t block : kStreamed) {
      copies[block] = TensorSet::allocate(layouts_[block], Location::pinned(device())).memory();
      seen_[block] = TensorSet::allocate(layouts_[block], Location::pinned(device()));
    }
    store_ = std::make_shared<HostStore>(layouts_, std::move(copies));
    set_values(1);
    ring_ = std::make_unique<SlotRing>(store_, GetParam(), &device());
    ring_->prefetch();
  }

  void set_values(uint64_t seed) {
    for (const size_t block : kStreamed) fill({layouts_[block], store_->copy_of(block)}, seed);
  }

  void pass(const std::vector<size_t>& blocks, Phase phase = Phase::kForward) {
    if (ring_->serves_graphs()) ring_->discard(0);
    for (const size_t block : blocks) {
      const Memory& slot = ring_->acquire({block, phase});
      if (layouts_[block]) queue_copy(stream_, {layouts_[block], slot}, seen_[block]);
      ring_->release();
    }
  }

  std::shared_ptr<Graph> capture(const std::vector<size_t>& blocks, Phase phase = Phase::kForward) {
    auto graph = Graph::capture(stream_);
    ring_->hand_over_to_graphs(*store_);
    pass(blocks, phase);
    graph->end();
    return graph;
  }

  void expect_seen(const std::vector<size_t>& blocks, uint64_t seed) {
    stream_.mark()->wait();
    for (auto& [block, seen] : seen_) {
      EXPECT_TRUE(holds(seen, std::ranges::count(blocks, block) > 0 ? seed : 0)) << block;
      fill(seen, 0);
    }
  }

  static constexpr std::array<size_t, 4> kStreamed{1, 2, 5, 6};
  const std::vector<size_t> all_{0, 1, 2, 3, 4, 5, 6};
  HostStream& stream_ = device().default_stream();
  BlockLayouts layouts_;
  std::map<size_t, TensorSet> seen_;
  std::shared_ptr<HostStore> store_;
  std::unique_ptr<SlotRing> ring_;
};

TEST_P(Replays, EachReplayFetchesTheValuesOfItsTimeBetweenOtherPasses) {
  pass(all_);
  expect_seen(all_, 1);
  const std::vector<size_t> backward(all_.rbegin(), all_.rend());
  const std::vector<size_t> shuffled{5, 3, 1, 6, 4, 2};
  const std::vector graphs{std::pair(capture(all_), all_),
                           {capture({0, 1, 2, 3}), {1, 2}},
                           {capture(shuffled), shuffled},
                           {capture(backward, Phase::kBackward), all_}};
  expect_seen({}, 0);
  uint64_t seed = 1;
  for (const auto& [graph, blocks] : graphs) {
    set_values(++seed);
    pass({0, 1});
    expect_seen({1}, seed);
    graph->replay(stream_);
    graph->replay(stream_);
    expect_seen(blocks, seed);
    graph->replay(stream_);
    pass(all_);
    expect_seen(all_, seed);
  }
}

TEST_P(Replays, AGraphDoesNotCountOnWhatAnotherFetchedAhead) {
  const auto first = capture({1});
  const auto second = Graph::capture(stream_);
  queue_copy(stream_, {layouts_[2], ring_->acquire({2})}, seen_[2]);
  ring_->release();
  second->end();
  set_values(2);
  second->replay(stream_);
  expect_seen({2}, 2);
}

TEST_P(Replays, TheNextBlockIsCopiedWhileThisOneComputes) {
  const auto graph = Graph::capture(stream_);
  ring_->hand_over_to_graphs(*store_);
  const std::byte* first = ring_->acquire({1}).spans()[0].data;
  const Event computing;
  stream_.launch([computing] { computing.wait(); });
  ring_->release();
  const TensorSet second(layouts_[2], ring_->acquire({2}));
  ring_->release();
  graph->end();
  ASSERT_EQ(second.memory().spans()[0].data == first, GetParam() == 1);
  set_values(2);
  graph->replay(stream_);
  const auto has_arrived = [&] {
    HostStream looking(device());
    queue_copy(looking, second, seen_[2]);
    looking.drain();
    return holds(seen_[2], 2);
  };
  // Looking at a slot while it is filled is a race, which a sanitizer would report.
  if (GetParam() > 1 && TOWLINE_SANITIZED == 0) {
    EXPECT_TRUE(eventually(has_arrived));
  }
  computing.set();
  stream_.drain();
  EXPECT_TRUE(has_arrived());
}

INSTANTIATE_TEST_SUITE_P(, Replays, ::testing::Values(1, 2, 3));

}  // namespace
}  // namespace towline::test
