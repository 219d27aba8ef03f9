// These tests check how transfers and streams wait for each other.

#include <towline/transport/copier.hpp>

#include "support/backend_test.hpp"

namespace towline::test {
namespace {

class Ordering : public SimulatedTest {
 protected:
  void TearDown() override {
    device().fail("");
    device().busy = false;
    HostDevice::use(nullptr);
    SimulatedTest::TearDown();
  }

  const Agent owner_{options_for("tcp")};
  const Peer peer_ = Agent(options_for("tcp")).connect(owner_.address());
};

TEST_F(Ordering, ARecordedEventEndsWithItsOwnStreamAndNoOther) {
  HostStream slow(device());
  HostStream quick(device());
  const StreamHold hold(slow);
  const Event late = Event::record(slow);
  quick.launch([] {});
  Event::record(quick).wait();
  EXPECT_FALSE(late.done());
  EXPECT_ERROR(late.set(), InvalidArgumentError, "cannot be set");
  hold.release();
  late.wait();
}

TEST_F(Ordering, AWriteSendsWhatTheCallersStreamHasYetToCompute) {
  const TensorSet remote = shaped({100'000});
  const TensorSet local = shaped({100'000});
  const TensorSet computed = pinned_like(local, 1);
  const Grant grant = owner_.expose("w", remote, true);
  const Prepared prepared = peer_.prepare_write("w", local);
  for (const bool is_prepared : {false, true}) {
    fill(local, 0);
    fill(remote, 0);
    const auto stream = std::make_shared<HostStream>(device());
    const StreamHold hold(*stream);
    queue_copy(*stream, computed, local);
    HostDevice::use(stream);
    const Transfer write = is_prepared ? prepared.run() : peer_.write("w", local);
    HostDevice::use(nullptr);
    EXPECT_ERROR(write.wait(50ms), TimeoutError, "");
    hold.release();
    write.wait();
    EXPECT_TRUE(holds(remote, 1));
  }
}

TEST_F(Ordering, AGatedTransferDoesNotWaitForWorkThatWasQueuedAfterIt) {
  const Grant grant = owner_.expose("w", pinned_like(shaped({1000})), true);
  const Event open;
  const Transfer write = peer_.write("w", shaped({1000}), {.after = open});
  const StreamHold hold(device().default_stream());
  const Event later = Event::record(device().default_stream());
  open.set();
  write.wait(30s);
  EXPECT_FALSE(later.done());
}

TEST_F(Ordering, FreeingADroppedTransfersMemoryHoldsUpNoOther) {
  const TensorSet local = shaped({1000});
  const Grant grant = owner_.expose("w", shaped({1000}, 1));
  const Event open;
  const Transfer ended = peer_.read("w", shaped({1000}), {.after = open});
  const Transfer timed_out = peer_.read("w", shaped({1000}), {.after = Event(), .timeout = 100ms});
  device().busy = true;
  open.set();
  ended.wait(30s);
  EXPECT_ERROR(timed_out.wait(30s), TimeoutError, "did not finish");
  peer_.read("w", local).wait(30s);
  device().busy = false;
}

TEST_F(Ordering, AReadLetsTheCallersStreamFinishWithTheOldBytes) {
  const TensorSet local = shaped({100'000}, 1);
  const TensorSet seen = pinned_like(local);
  const Grant grant = owner_.expose("w", pinned_like(local, 2));
  const StreamHold hold(device().default_stream());
  queue_copy(device().default_stream(), local, seen);
  const Event open;
  open.set();
  const Transfer read = peer_.read("w", local, {.after = open});
  EXPECT_ERROR(read.wait(50ms), TimeoutError, "");
  hold.release();
  read.wait();
  EXPECT_TRUE(holds(seen, 1));
  EXPECT_TRUE(holds(local, 2));
}

TEST_F(Ordering, PeersSeeAGrantOnlyOnceItHasBeenComputedAndOtherGrantsGoOn) {
  const TensorSet remote = shaped({100'000});
  const TensorSet computed = pinned_like(remote, 1);
  const TensorSet local = pinned_like(remote);
  const Grant other = owner_.expose("other", shaped({100'000}, 2));
  const StreamHold hold(device().default_stream());
  queue_copy(device().default_stream(), computed, remote);
  const Grant grant = owner_.expose("w", remote);
  const Transfer read = peer_.read("w", local);
  peer_.read("other", pinned_like(remote)).wait();
  EXPECT_ERROR(read.wait(50ms), TimeoutError, "");
  hold.release();
  read.wait();
  EXPECT_TRUE(holds(local, 1));
}

TEST_F(Ordering, NoTransferWaitsForAnotherStreamOrForTheWholeDevice) {
  const TensorSet local = shaped({9 * kMiB});
  const Grant grant = owner_.expose("w", shaped({9 * kMiB}, 1), true);
  HostStream busy(device());
  const StreamHold hold(busy);
  const Event pending = Event::record(busy);
  const uint64_t synchronisations = device().synchronisations;
  peer_.read("w", local, {.checksum = true}).wait();
  peer_.write("w", local).wait();
  EXPECT_EQ(device().synchronisations, synchronisations);
  EXPECT_FALSE(pending.done());
}

TEST_F(Ordering, AStreamWaitsForACopyThatTheHostDoesNotWaitFor) {
  const TensorSet local = shaped({100'000});
  const TensorSet seen = pinned_like(local);
  HostStream producer(device());
  HostStream consumer(device());
  const Copier copier;
  const StreamHold hold(producer);
  const Transfer copy = copier.copy(pinned_like(local, 1), local, Event::record(producer));
  copy.wait_on(consumer);
  queue_copy(consumer, local, seen);
  const Event consumed = Event::record(consumer);
  EXPECT_ERROR(consumed.wait(50ms), TimeoutError, "");
  hold.release();
  consumed.wait();
  EXPECT_TRUE(holds(seen, 1));
}

TEST_F(Ordering, AStreamCannotPassAnEventThatIsNotYetRecordedOrHasFailed) {
  HostStream stream(device());
  const Event later;
  EXPECT_ERROR(later.wait_on(stream, 20ms), TimeoutError, "still pending");
  EXPECT_ERROR(peer_.read("missing", shaped({8})).wait_on(stream), NotFoundError, "'missing'");
}

TEST_F(Ordering, ADeviceThatFailsEndsEveryWaitWithItsReason) {
  const TensorSet local = shaped({9 * kMiB});
  const TensorSet pinned = pinned_like(local);
  const Grant on_host = owner_.expose("host", pinned);
  const Grant on_device = owner_.expose("device", local);
  peer_.read("device", pinned).wait();
  device().fail("an illegal instruction");
  EXPECT_ERROR(peer_.read("host", local).wait(), ResourceError, "an illegal instruction");
  EXPECT_ERROR(peer_.read("device", pinned).wait(), ResourceError, "an illegal instruction");
  const Copier copier;
  EXPECT_ERROR(copier.copy(pinned, local).wait(), ResourceError, "an illegal instruction");
  EXPECT_ERROR(pinned.copy_to(local), ResourceError, "an illegal instruction");
  on_device.revoke();
  peer_.read("host", pinned_like(local)).wait();
}

}  // namespace
}  // namespace towline::test
