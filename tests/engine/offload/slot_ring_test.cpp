#include <atomic>
#include <random>

#include <towline/engine/offload/schedule/slot_ring.hpp>

#include "support/blocks.hpp"
#include "support/expect.hpp"

namespace towline::test {
namespace {

/// Delays or fails the reads of another source, and records which were asked for.
class FaultySource final : public Source {
 public:
  explicit FaultySource(TensorSet tensors) : inner_(std::move(tensors)) {}

  const Layout& layout() const override { return inner_.layout(); }
  std::string describe() const override { return "a test"; }

  Transfer read(TensorSet into, std::optional<Event> after) const override {
    asked.push_back(into.layout().entries()[0].name);
    if (gate) after = gate;
    const Event start;
    delays_.emplace_back(
        [start, after, wait = delay, fails = failing](const std::stop_token& stop) {
          while (after && !after->done() && !stop.stop_requested())
            std::this_thread::sleep_for(100us);
          std::this_thread::sleep_for(wait);
          start.set(fails ? Status(Code::kConnection, "the source is down") : Status());
        });
    return inner_.read(std::move(into), start);
  }

  Duration delay{};
  bool failing = false;
  std::optional<Event> gate;
  mutable std::vector<std::string> asked;

 private:
  LocalSource inner_;
  mutable std::vector<std::jthread> delays_;
};

/// A fixture with five unequal blocks, each of which is one of the tensors "t0" to "t4".
class SlotRingTest : public ::testing::Test {
 protected:
  SlotRing make_ring(size_t prefetch) { return {store_, prefetch + 1}; }

  /// Runs a block, and checks that it is in its slot from the start of compute to the end.
  void run(SlotRing& ring, size_t block, Duration compute = {},
           Phase phase = Phase::kForward) const {
    const TensorSet slot(store_->layouts()[block], ring.acquire({block, phase}));
    EXPECT_TRUE(holds(slot, 1)) << "block " << block << " had not arrived";
    std::this_thread::sleep_for(compute);
    EXPECT_TRUE(holds(slot, 1)) << "block " << block << " was overwritten during compute";
    ring.release();
  }

  /// Runs blocks "0" to "4" forward, and "a" to "e" backward. Returns the blocks that were fetched.
  std::string fetched_for(SlotRing& ring, std::string_view visits) const {
    source_->asked.clear();
    for (const char visit : visits) {
      visit < 'a' ? run(ring, visit - '0') : run(ring, visit - 'a', {}, Phase::kBackward);
    }
    std::string fetched;
    for (const std::string& name : source_->asked) fetched += name.back();
    return fetched;
  }

  std::shared_ptr<FaultySource> source_ =
      std::make_shared<FaultySource>(packed({5000, 90'000, 8, 40'000, 70'000}, 1));
  std::shared_ptr<BlockStore> store_ = store_of(source_);
};

TEST_F(SlotRingTest, ComputeWaitsForSlowCopies) {
  source_->delay = 10ms;
  SlotRing ring = make_ring(1);
  for (size_t step = 0; step < 10; ++step) run(ring, step % 5);
  EXPECT_GT(ring.timeline().total().stall_time, Duration{});
}

TEST_F(SlotRingTest, CopiesWaitForSlowCompute) {
  SlotRing ring = make_ring(1);
  for (size_t step = 0; step < 10; ++step) run(ring, step % 5, 10ms);
}

TEST_F(SlotRingTest, PrefetchWrapsIntoTheNextPassAndFetchesNothingTwice) {
  SlotRing ring = make_ring(1);
  EXPECT_EQ(ring.slots(), 2);
  EXPECT_EQ(ring.slot_bytes(), 90'000);
  for (size_t block = 0; block < 5; ++block) run(ring, block);
  EXPECT_THAT(source_->asked, ::testing::ElementsAre("t0", "t1", "t2", "t3", "t4", "t0", "t1"));
  EXPECT_EQ(ring.timeline().total().bytes_fetched, 205'008);
}

TEST_F(SlotRingTest, WithASlotForEveryBlockEachIsFetchedOnce) {
  SlotRing ring = make_ring(100);
  for (size_t step = 0; step < 15; ++step) run(ring, step % 5);
  EXPECT_EQ(ring.slots(), 5);
  EXPECT_EQ(source_->asked.size(), 5);
}

TEST_F(SlotRingTest, BlocksMayBeSkippedRepeatedOrReordered) {
  std::mt19937 random(6);
  for (size_t prefetch = 0; prefetch < 5; ++prefetch) {
    SlotRing ring = make_ring(prefetch);
    for (int step = 0; step < 60; ++step) {
      source_->delay = random() % 300 * 1us;
      run(ring, random() % 5, random() % 300 * 1us);
    }
  }
}

TEST_F(SlotRingTest, AnOrderThatRepeatsIsLearntSoThatNoFetchIsWastedOrLate) {
  // A pass fetches the blocks that it runs, two blocks ahead, except those that are still in a
  // slot.
  for (const auto& [pass, fetches] : {std::pair("024", "402"),
                                      {"43210", "21043"},
                                      {"0011122", "201"},
                                      {"01020304", "2341"},
                                      {"01234edcba", "234210"}}) {
    SlotRing ring = make_ring(1);
    fetched_for(ring, text(pass, pass));
    EXPECT_EQ(fetched_for(ring, pass), fetches) << pass;
  }
}

TEST_F(SlotRingTest, ABlockThatMayChangeBetweenPassesIsFetchedAheadOnlyWithinItsPass) {
  SlotRing ring = make_ring(1);
  fetched_for(ring, "01234");
  ring.fetch_only_within_pass(3);
  EXPECT_EQ(fetched_for(ring, "01234"), "23401");
  ring.fetch_only_within_pass(0);
  EXPECT_EQ(fetched_for(ring, "01234"), "234");
  EXPECT_EQ(fetched_for(ring, "0"), "012");
}

TEST_F(SlotRingTest, TheFirstBackwardPassIsExpectedInReverse) {
  SlotRing ring = make_ring(1);
  fetched_for(ring, "01234e");
  EXPECT_EQ(fetched_for(ring, "dcba"), "10");
}

TEST_F(SlotRingTest, AResidentBlockIsOnlyTimed) {
  BlockLayouts layouts = store_->layouts();
  layouts[1] = nullptr;
  store_ = std::make_shared<SourceStore>(layouts, source_);
  SlotRing ring = make_ring(1);
  EXPECT_EQ(ring.slot_bytes(), 70'000);
  EXPECT_EQ(fetched_for(ring, "0"), "023");
  EXPECT_EQ(ring.acquire({1}).size(), 0);
  std::this_thread::sleep_for(5ms);
  ring.release();
  const BlockStats& stats = ring.timeline().by_block()[1];
  EXPECT_EQ(std::pair(stats.runs, stats.fetches), std::pair(1UL, 0UL));
  EXPECT_GE(stats.compute_time, 5ms);
}

TEST_F(SlotRingTest, OtherWorkIsDoneOnlyWhileTheBlockIsAwaited) {
  const Event open;
  source_->gate = open;
  SlotRing ring = make_ring(0);
  int calls = 0;
  const auto work = [&] {
    if (++calls == 3) open.set();
    if (calls >= 3) std::this_thread::sleep_for(1ms);
    return true;
  };
  ring.acquire({0}, work);
  EXPECT_GE(calls, 3);
  source_->gate.reset();
  ring.release();
  EXPECT_GE(ring.timeline().by_block()[0].deferred_time, 1ms);

  store_ = home_of(store_->layouts(), {});
  ring.change_store(store_);
  calls = 0;
  ring.acquire({2}, work);
  EXPECT_EQ(calls, 0) << "so small a block is copied at once";
}

TEST_F(SlotRingTest, ACacheWithinItsBudgetSparesTheSource) {
  store_ = HostStore::cache(store_, 100'000, {});
  const std::vector<std::string> cached = source_->asked;
  EXPECT_EQ(store_->host_bytes(), 5000 + 90'000 + 8);
  SlotRing ring = make_ring(0);
  const std::string fetched = fetched_for(ring, "0123401234");
  for (const char block : std::string_view("01234")) {
    EXPECT_NE(fetched.find(block) == std::string::npos,
              std::ranges::count(cached, text('t', block)) == 0);
  }
}

TEST(Timeline, KeepsEveryTotalAndTheLatestEntries) {
  Timeline timeline(2);
  Clock::time_point now;
  for (size_t count = 0; count <= Timeline::kKept; ++count, now += 2us) {
    timeline.add({Timeline::Activity::kForward, count == 0 ? 0U : 1U, now, now + 1us});
  }
  EXPECT_EQ(timeline.total().compute_time, (Timeline::kKept + 1) * 1us);
  EXPECT_EQ(timeline.by_block()[0].runs, 1);
  const std::string trace = timeline.to_trace(std::vector<std::string>{"first", "a\"b\xff"});
  EXPECT_THAT(trace, ::testing::Not(::testing::HasSubstr("first")));
  EXPECT_THAT(trace, ::testing::HasSubstr(R"("name":"forward a\"b)"));
}

TEST_F(SlotRingTest, RecoversWhenTheSourceDoes) {
  source_->failing = true;
  SlotRing ring = make_ring(1);
  EXPECT_ERROR(ring.acquire({0}), ConnectionError, "the source is down");
  std::this_thread::sleep_for(100ms);
  source_->failing = false;
  for (size_t block = 0; block < 5; ++block) run(ring, block);
}

}  // namespace
}  // namespace towline::test
