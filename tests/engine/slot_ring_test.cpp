#include <atomic>
#include <random>

#include <towline/engine/offload/slot_ring.hpp>

#include "support/expect.hpp"
#include "support/patterns.hpp"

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
  mutable std::vector<std::string> asked;

 private:
  HostSource inner_;
  mutable std::vector<std::jthread> delays_;
};

/// Five unequal blocks, each one of the tensors "t0" to "t4".
class SlotRingTest : public ::testing::Test {
 protected:
  SlotRing make_ring(size_t prefetch) {
    std::vector<std::shared_ptr<const Layout>> blocks;
    for (const Layout::Entry& entry : source_->layout().entries()) {
      blocks.push_back(std::make_shared<Layout>(pack_separately({entry})));
    }
    return {source_, std::move(blocks), prefetch};
  }

  /// The block must be in its slot from the start of compute to its end.
  static void run(SlotRing& ring, size_t block, Duration compute = {}) {
    const TensorSet slot = ring.acquire(block);
    EXPECT_EQ(slot.layout().entries()[0].name, text('t', block));
    EXPECT_TRUE(holds(slot, 1)) << "block " << block << " had not arrived";
    std::this_thread::sleep_for(compute);
    EXPECT_TRUE(holds(slot, 1)) << "block " << block << " was overwritten during compute";
    ring.release();
  }

  std::shared_ptr<FaultySource> source_ =
      std::make_shared<FaultySource>(packed({5000, 90'000, 8, 40'000, 70'000}, 1));
};

TEST_F(SlotRingTest, ComputeWaitsForSlowCopies) {
  source_->delay = 10ms;
  SlotRing ring = make_ring(1);
  for (size_t step = 0; step < 10; ++step) run(ring, step % 5);
  EXPECT_GT(ring.stats().stall_time, Duration{});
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
  EXPECT_EQ(ring.stats().bytes_fetched, 205'008);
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

TEST_F(SlotRingTest, RecoversWhenTheSourceDoes) {
  source_->failing = true;
  SlotRing ring = make_ring(1);
  EXPECT_ERROR(ring.acquire(0), ConnectionError, "the source is down");
  std::this_thread::sleep_for(100ms);
  source_->failing = false;
  for (size_t block = 0; block < 5; ++block) run(ring, block);
}

}  // namespace
}  // namespace towline::test
