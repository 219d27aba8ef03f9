// Tests of the two events that guard each slot, with compute and copies both queued on a device.

#include <towline/engine/offload/schedule/slot_ring.hpp>
#include <towline/engine/pool/node.hpp>
#include <towline/engine/pool/pool.hpp>

#include "support/backend_test.hpp"
#include "support/blocks.hpp"

namespace towline::test {
namespace {

/// A fixture with five unequal blocks. A block's compute copies its slot, and the copies are
/// checked when all compute is done.
class Streamed {
 protected:
  static TensorSet weights(Location location) {
    return on_host(packed({5000, 2'000'000, 8, 40'000, 1'500'000}, 1)).packed(location);
  }

  static SlotRing ring_on(const std::shared_ptr<const Source>& source, size_t prefetch = 1) {
    return {store_of(source), prefetch + 1, test_device()};
  }

  /// Runs one block. `before` queues any work that is meant to make the compute slow.
  void run(SlotRing& ring, size_t block, const std::function<void()>& before = [] {}) {
    compute(ring, {block}, before);
    ring.release();
  }

  TensorSet compute(SlotRing& ring, BlockRun run, const std::function<void()>& before = [] {}) {
    const Memory copy(Allocation::create(ring.slot_bytes(), Location::pinned(*test_device())));
    TensorSet slot(layouts_[run.block], ring.acquire(run));
    before();
    queue_copy(*test_device()->current_stream(), slot,
               seen_.emplace_back(slot.shared_layout(), copy));
    return slot;
  }

  void expect_every_block_was_whole() {
    test_device()->current_stream()->mark()->wait();
    for (size_t step = 0; step < seen_.size(); ++step) EXPECT_TRUE(holds(seen_[step], 1)) << step;
    seen_.clear();
  }

  /// These layouts are made before the test's memory is chosen, and so come from tensors on the
  /// host.
  const BlockLayouts layouts_ = block_each(weights({}).layout());
  std::vector<TensorSet> seen_;
};

class DeviceSlots : public DeviceTest, public Streamed {};

TEST_P(DeviceSlots, FromPinnedPageableAndRemoteMemoryInAnyOrder) {
  const PoolNode node(options_for("tcp"));
  const Pool pool(node.address(), options_for("tcp"));
  pool.publish("w", weights(test_location()));
  const std::array<std::shared_ptr<const Source>, 3> sources{
      std::make_shared<LocalSource>(weights(Location::pinned(*test_device()))),
      std::make_shared<LocalSource>(weights({})), pool.open("w")};
  for (const auto& source : sources) {
    for (const size_t prefetch : {0, 1, 4}) {
      SlotRing ring = ring_on(source, prefetch);
      for (const size_t block : {0, 1, 2, 3, 4, 0, 1, 1, 4, 2, 0}) run(ring, block);
      expect_every_block_was_whole();
    }
  }
}

TEST_P(DeviceSlots, ForwardAndBackwardThroughAPinnedCache) {
  const PoolNode node(options_for("tcp"));
  const Pool pool(node.address(), options_for("tcp"));
  pool.publish("w", weights({}));
  const Location pinned = Location::pinned(*test_device());
  SlotRing ring(HostStore::cache(store_of(pool.open("w")), 2'000'000, pinned), 2, test_device());
  for (size_t step = 0; step < 30; ++step) {
    const size_t turn = step % 10;
    compute(ring, turn < 5 ? BlockRun{turn} : BlockRun{9 - turn, Phase::kBackward});
    ring.release();
  }
  expect_every_block_was_whole();
  EXPECT_TRUE(eventually([&] { return ring.timeline().total().runs == 30; }));
  EXPECT_EQ(ring.timeline().by_block()[4].fetches, 4) << "once the turn is learnt, it stays for it";
}

TEST_P(DeviceSlots, AChangeIsAtHomeForTheStreamsNextWorkAndForLaterFetches) {
  const Location pinned = Location::pinned(*test_device());
  const auto store = home_of(layouts_, pinned);
  const TensorSet host_copy(store->layouts()[1], store->copy_of(1));
  const TensorSet changed = pinned_like(host_copy, 2);
  const std::array seen{pinned_like(host_copy), pinned_like(host_copy)};
  const auto stream = test_device()->current_stream();
  SlotRing ring(store, 1, test_device());

  queue_copy(*stream, changed, compute(ring, {1}));
  ring.write_back(*store);
  ring.release();
  queue_copy(*stream, host_copy, seen[0]);
  run(ring, 4);
  queue_copy(*stream, {host_copy.shared_layout(), ring.acquire({1})}, seen[1]);
  ring.release();

  expect_every_block_was_whole();
  EXPECT_TRUE(holds(seen[0], 2));
  EXPECT_TRUE(holds(seen[1], 2));
  EXPECT_TRUE(eventually([&] { return ring.timeline().total().bytes_written_back == 2'000'000; }));
}

ON_EVERY_DEVICE(DeviceSlots);

class Gates : public SimulatedTest, public Streamed {
 protected:
  static std::shared_ptr<Source> pinned_source() {
    return std::make_shared<LocalSource>(weights(Location::pinned(device())));
  }
};

TEST_F(Gates, ComputeWaitsForACopyThatIsHeldUp) {
  const auto source = pinned_source();
  // The first fetches come after this stream's work, and compute runs on another.
  const auto loading = std::make_shared<HostStream>(device());
  const StreamHold hold(*loading);
  HostDevice::use(loading);
  SlotRing ring = ring_on(source);
  ring.prefetch();
  HostDevice::use(nullptr);
  for (size_t block = 0; block < 5; ++block) run(ring, block);
  std::this_thread::sleep_for(50ms);
  hold.release();
  expect_every_block_was_whole();
  EXPECT_TRUE(eventually([&] { return ring.timeline().total().fetches == 5; }));
  EXPECT_GT(ring.timeline().total().stall_time, Duration{});
}

TEST_F(Gates, ACopyWaitsForSlowCompute) {
  for (const auto& source :
       {pinned_source(), std::shared_ptr<Source>(new LocalSource(weights({})))}) {
    SlotRing ring = ring_on(source);
    for (size_t step = 0; step < 10; ++step) {
      run(ring, step % 5,
          [] { device().default_stream().launch([] { std::this_thread::sleep_for(20ms); }); });
    }
    expect_every_block_was_whole();
  }
}

// The current stream changes like this at the end of a backward pass. Without the change, a copy
// would also follow the thread's own stream.
TEST_F(Gates, CopiesWaitForComputeThoughAnotherStreamIsCurrentByThen) {
  const auto store = home_of(layouts_, Location::pinned(device()));
  const TensorSet host_copy(layouts_[1], store->copy_of(1));
  const TensorSet changed = pinned_like(host_copy, 2);
  const auto computing = std::make_shared<HostStream>(device());
  SlotRing ring(store, 1, &device());
  for (const size_t block : {0, 1}) {
    HostDevice::use(computing);
    const TensorSet slot = compute(
        ring, {block}, [&] { computing->launch([] { std::this_thread::sleep_for(50ms); }); });
    if (block == 1) queue_copy(*computing, changed, slot);
    HostDevice::use(nullptr);
    if (block == 1) ring.write_back(*store);
    ring.release();
  }
  computing->mark()->wait();
  expect_every_block_was_whole();
  EXPECT_TRUE(holds(host_copy, 2));
}

TEST_F(Gates, TheHostQueuesWholePassesWithoutWaitingForTheDevice) {
  SlotRing ring = ring_on(pinned_source());
  const uint64_t synchronisations = device().synchronisations;
  const StreamHold hold(device().default_stream());
  for (size_t step = 0; step < 15; ++step) run(ring, step % 5);
  EXPECT_EQ(ring.timeline().total().fetches, 0);
  EXPECT_EQ(device().synchronisations, synchronisations);
  hold.release();
  expect_every_block_was_whole();
}

TEST_F(Gates, OtherWorkIsQueuedAheadOfTheWaitForABlock) {
  const auto loading = std::make_shared<HostStream>(device());
  const StreamHold hold(*loading);
  SlotRing ring = ring_on(pinned_source());
  HostDevice::use(loading);
  ring.prefetch();
  HostDevice::use(nullptr);
  const Event worked;
  int pieces = 1;
  ring.acquire({0}, [&] {
    if (pieces == 0) return false;
    device().default_stream().launch([worked] { worked.set(); });
    return pieces-- > 0;
  });
  ring.release();
  worked.wait(60s);
  hold.release();
}

TEST_F(Gates, TheSlotsOutlastTheComputeThatIsQueued) {
  {
    SlotRing ring = ring_on(pinned_source(), 4);
    run(ring, 1,
        [] { device().default_stream().launch([] { std::this_thread::sleep_for(50ms); }); });
  }
  expect_every_block_was_whole();
}

}  // namespace
}  // namespace towline::test
