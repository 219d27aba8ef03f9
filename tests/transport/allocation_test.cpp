// Each allocation on a transfer's path is made to fail in turn, on both sides.

#include <future>

#include <towline/engine/pool/node.hpp>
#include <towline/engine/pool/pool.hpp>
#include <towline/engine/pool/protocol/roster.hpp>
#include <towline/transport/runtime.hpp>

#include "support/backend_test.hpp"
#include "support/failing_heap.hpp"

namespace towline::test {
namespace {

using ::testing::AnyOf;
using ::testing::HasSubstr;

struct Trial {
  /// Whether the transfer got as far as the first fault.
  bool faulted;
  Status outcome;
};

/// Starts a transfer and waits for its end, while the heap fails as it is told to.
template <class Start>
Trial run_failing(uint64_t spared, uint64_t count, const char* thread, const Start& start) {
  std::optional<Transfer> transfer;
  const FailingHeap heap(spared, count, thread);
  const Status started = attempt([&] { start(transfer); });
  // Neither wait calls the heap.
  for (int spins = 0; transfer && !transfer->done() && spins < 200; ++spins) {
    std::this_thread::sleep_for(50us);
  }
  const bool ended = !transfer || eventually([&] { return transfer->done(); });
  const bool faulted = FailingHeap::mend();
  if (!ended) return {faulted, {Code::kTimeout, "the transfer never ended"}};
  return {faulted, transfer ? transfer->outcome() : started};
}

class FailedAllocations : public BackendTest {
 protected:
  enum class Kind : uint8_t { kRead, kWrite, kCancelledRead };

  /// Fails `count` allocations from the first on, then from the second on, and so on to the last.
  static void sweep(Kind kind, uint64_t count, const std::vector<int64_t>& sizes, bool urgent) {
    AgentOptions settings = options();
    if (in_guest()) settings.nic = "rxe0";
    const Agent owner(settings);
    const Agent initiator(settings);
    const TensorSet remote = scattered(sizes);
    const TensorSet local = scattered(sizes);
    const TensorSet spare = scattered(sizes);
    const bool writes = kind == Kind::kWrite;
    std::optional<Peer> peer;
    uint64_t errors = 0;
    for (uint64_t spared = 0; !HasFailure(); ++spared) {
      SCOPED_TRACE(text("after ", spared, " allocations"));
      const uint64_t seed = 2 * spared + 1;
      fill(writes ? local : remote, seed);
      // An emulated NIC takes too long to connect each time.
      if (!in_guest() || !peer || !peer->connected()) peer = initiator.connect(owner.address());
      const Grant grant = owner.expose("w", remote, true);
      if (urgent) peer->prepare_read("w", local);  // So that it has its lease.
      const Event gate;
      TransferOptions how{.notice = "a notice that is too long to be stored in place",
                          .after = gate,
                          .timeout = 100s,
                          .urgent = urgent,
                          .checksum = true};
      if (urgent) gate.set();  // So that it starts on the caller's thread.
      const auto [faulted, outcome] =
          run_failing(spared, count, nullptr, [&](std::optional<Transfer>& transfer) {
            transfer = writes ? peer->write("w", local, std::move(how))
                              : peer->read("w", local, std::move(how));
            gate.set();
            if (kind != Kind::kCancelledRead) return;
            std::this_thread::sleep_for(spared % 8 * 100us);
            transfer->request_stop();
          });

      if (outcome.ok()) {
        EXPECT_TRUE(holds(writes ? remote : local, seed));
      } else if (kind != Kind::kCancelledRead || outcome.code() != Code::kCancelled) {
        ++errors;
        EXPECT_TRUE(faulted) << outcome.message();
        // The owner hangs up if it cannot answer.
        ASSERT_THAT(outcome.code(), AnyOf(Code::kResource, Code::kConnection)) << outcome.message();
      }
      fill(local, seed + 1);
      const Transfer next = peer->read("w", spare);
      ASSERT_TRUE(eventually([&] { return next.done(); }));
      if (next.failed()) {
        EXPECT_FALSE(peer->connected()) << next.outcome().message();
      } else if (!writes) {
        EXPECT_TRUE(holds(spare, seed));
      }
      grant.revoke();
      EXPECT_TRUE(holds(local, seed + 1)) << "a transfer that had ended wrote to its memory";
      if (!faulted) break;
    }
    EXPECT_GT(errors, 0);
    const Grant grant = owner.expose("w", scattered(sizes, 1));
    initiator.connect(owner.address()).read("w", local).wait();
    EXPECT_TRUE(holds(local, 1));
  }

  /// First one allocation fails, and then all from that one on. A simulated device needs the heap
  /// to say when its copies have ended, so it gets only the first.
  static void sweep(Kind kind, const std::vector<int64_t>& sizes, bool urgent) {
    sweep(kind, 1, sizes, urgent);
    if (test_device() == nullptr) sweep(kind, FailingHeap::kAll, sizes, urgent);
  }

  static std::vector<int64_t> bulk() { return {in_guest() ? 70'001 : 1'100'000, 3}; }
};

TEST_P(FailedAllocations, EndARead) { sweep(Kind::kRead, bulk(), false); }
TEST_P(FailedAllocations, EndAWrite) { sweep(Kind::kWrite, bulk(), false); }
TEST_P(FailedAllocations, EndATinyRead) { sweep(Kind::kRead, {100}, true); }
TEST_P(FailedAllocations, DoNotHoldUpACancel) { sweep(Kind::kCancelledRead, bulk(), false); }

TEST_P(FailedAllocations, EndATransposingTransferAndFreeItsSlots) {
  AgentOptions settings = options();
  if (in_guest()) settings.nic = "rxe0";
  const Agent owner(settings);
  const Agent initiator(settings);
  const int64_t side = in_guest() || test_device() != nullptr ? 40 : 400;
  const TensorSet remote = shaped({side, side}, 0, "float64");
  const TensorSet by_rows = shaped({side, side}, 0, "float64");
  const View transposed{DType::named("float64"), {side, side}, {1, side}};
  const TensorSet local(
      std::make_shared<const Layout>(std::vector<Layout::Entry>{{"t0", transposed}}),
      shaped({side, side}, 0, "float64").memory());
  // The connection is kept where it can be, so that lost slots add up and stop a later transfer.
  std::optional<Peer> peer;
  uint64_t seed = 0;
  const auto try_once = [&](bool writes, uint64_t spared, uint64_t count) {
    SCOPED_TRACE(text(writes ? "a write" : "a read", " after ", spared, " allocations"));
    fill(writes ? by_rows : remote, ++seed);
    if (writes) by_rows.copy_to(local);
    if (!peer || !peer->connected()) peer = initiator.connect(owner.address());
    const Grant grant = owner.expose("w", remote, true);
    const Trial trial = run_failing(spared, count, nullptr, [&](std::optional<Transfer>& transfer) {
      transfer = writes ? peer->write("w", local) : peer->read("w", local);
    });
    if (trial.outcome.ok()) {
      local.copy_to(by_rows);
      EXPECT_TRUE(holds(writes ? remote : by_rows, seed));
    } else {
      EXPECT_THAT(trial.outcome.code(), AnyOf(Code::kResource, Code::kConnection))
          << trial.outcome.message();
    }
    // This finds a hang-up that is still on its way, so that the next trial dials again.
    const Transfer next = peer->read("w", local);
    EXPECT_TRUE(eventually([&] { return next.done(); }));
    grant.revoke();
    return trial.faulted && !HasFailure();
  };
  for (const bool writes : {false, true}) {
    for (const uint64_t count : {uint64_t{1}, FailingHeap::kAll}) {
      if (count > 1 && test_device() != nullptr) continue;  // As in `sweep`.
      for (uint64_t spared = 0; try_once(writes, spared, count);) ++spared;
    }
  }
}

ON_EVERY_BACKEND(FailedAllocations);
ON_DEVICES(FailedAllocations, "tcp_simulated", "shm_simulated");

TEST(LocalFailures, EndAReadFromAPoolAndAreNotBlamedOnAReplica) {
  const PoolNode home(options_for("tcp"), 10 * kMiB);
  const PoolNode other(options_for("tcp"), 10 * kMiB, home.address());
  const Pool pool(home.address(), options_for("tcp"));
  pool.publish("w", packed({kMiB}, 1), {.replicas = 2});
  const auto weights = pool.open("w");
  const TensorSet into = packed({kMiB});
  weights->read(into, std::nullopt).wait();

  ::testing::internal::CaptureStderr();
  for (const uint64_t count : {uint64_t{1}, FailingHeap::kAll}) {
    uint64_t spared = 0;
    for (; !HasFailure(); ++spared) {
      fill(into, 0);
      const auto [faulted, outcome] = run_failing(
          spared, count, "towline-fetch",
          [&](std::optional<Transfer>& transfer) { transfer = weights->read(into, std::nullopt); });
      if (outcome.ok()) {
        EXPECT_TRUE(holds(into, 1));
      } else {
        EXPECT_EQ(outcome.code(), Code::kResource) << outcome.message();
        EXPECT_THAT(outcome.message(), HasSubstr("out of memory"));
      }
      if (!faulted) break;
    }
    EXPECT_GT(spared, 0);
  }
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "");
  weights->read(into, std::nullopt).wait();
  EXPECT_TRUE(holds(into, 1));
}

TEST(LocalFailures, AreToldFromANodesOwnWantOfMemory) {
  const Status shortage(Code::kResource, "out of memory");
  EXPECT_TRUE(pooling::is_local_failure(shortage.within("cannot read")));
  EXPECT_FALSE(
      pooling::is_local_failure(Status::parse(shortage.serialize()).within("cannot read")));
}

TEST(Text, IsNeverCutShortByAFailedAllocation) {
  const std::string part(5000, 'x');
  const FailingHeap heap(0, 1);
  const Status made = attempt([&] { text(part, part); });
  EXPECT_TRUE(FailingHeap::mend());
  EXPECT_EQ(made.code(), Code::kResource);
}

TEST(Runtimes, ABackendThatIsStartingHoldsUpNothingThatTheControlThreadCalls) {
  Runtime runtime(options_for("auto"));
  const Event starting;
  const Event may_start;
  const std::function<void()> pause = [&] {
    starting.set();
    may_start.wait();
  };
  std::jthread starter([&] {
    before_next_allocation(pause);
    runtime.backend("tcp");
  });
  starting.wait();
  const Event called;
  runtime.control().post([&] {
    runtime.devices();
    runtime.dial_in_background([called] { called.set(); });
  });
  EXPECT_TRUE(eventually([&] { return called.done(); }));
  may_start.set();
  starter.join();
  called.wait();
  runtime.stop();
}

}  // namespace
}  // namespace towline::test
