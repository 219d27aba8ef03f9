// Each allocation on a transfer's path is made to fail in turn, on both sides.

#include <sys/resource.h>

#include <fstream>
#include <future>

#include <towline/engine/base/peer_cache.hpp>
#include <towline/engine/pool/node.hpp>
#include <towline/engine/pool/pool.hpp>
#include <towline/storage/layout/copy_queue.hpp>
#include <towline/transport/initiator/connection.hpp>
#include <towline/transport/runtime/runtime.hpp>
#include <towline/transport/target/listener.hpp>

#include "support/allocation_trial.hpp"
#include "support/rogue_peer.hpp"

namespace towline::test {
namespace {

using ::testing::AnyOf;
using ::testing::HasSubstr;

class FailedAllocations : public AllocationTest {
 protected:
  enum class Kind : uint8_t { kRead, kWrite, kCancelledRead };

  /// Fails `count` allocations starting at the first, then starting at the second, and so on to the
  /// last.
  static void sweep(Kind kind, uint64_t count, const std::vector<int64_t>& sizes, bool urgent) {
    const Agent owner(on_one_rail());
    const Agent initiator(on_one_rail());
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
      if (urgent) peer->prepare_read("w", local);  // Preparing fetches the lease beforehand.
      const Event gate;
      TransferOptions how{.notice = "a notice that is too long to be stored in place",
                          .after = gate,
                          .timeout = 100s,
                          .urgent = urgent,
                          .checksum = true};
      if (urgent) gate.set();  // With its gate open, the transfer starts on the caller's thread.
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
        // The target hangs up if it cannot answer.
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

  /// Sweeps with one failed allocation, and then with all failing from that one on. A simulated
  /// device needs the heap to say when its copies have ended, so it gets only the first sweep.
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
  const Agent owner(on_one_rail());
  const Agent initiator(on_one_rail());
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
    SCOPED_TRACE(writes ? "a write" : "a read");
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
    return trial.faulted;
  };
  for (const bool writes : {false, true}) {
    for_each_fault(std::bind_front(try_once, writes));
  }
}

TEST_P(FailedAllocations, WhileALeaseOpensEndOnlyTheTransfersThatWaitForIt) {
  const Agent owner(on_one_rail());
  const Peer peer = Agent(on_one_rail()).connect(owner.address());
  const std::string name = "a name that is too long to be stored in place";
  const TensorSet remote = scattered({1000, 3}, 1);
  const TensorSet nothing;
  uint64_t errors = 0;
  for_each_fault([&](uint64_t spared, uint64_t count) {
    const Grant grant = owner.expose(name, remote);
    // Neither transfer moves a byte. The second asks for the lease again if the first is refused.
    std::optional<Transfer> first;
    const auto [faulted, outcome] =
        run_failing(spared, count, nullptr, [&](std::optional<Transfer>& second) {
          first = peer.read(name, nothing);
          second = peer.read(name, nothing);
        });
    for (const Status& each : {first ? first->outcome() : outcome, outcome}) {
      EXPECT_THAT(each.code(), AnyOf(Code::kOk, Code::kResource)) << each.message();
      errors += each.ok() ? 0 : 1;
    }
    if (spared % 2 == 0) {
      const TensorSet local = scattered({1000, 3});
      peer.read(name, local).wait();
      EXPECT_TRUE(holds(local, 1));
    }
    // A lease that was lost on the way would have the peer fenced here.
    grant.revoke();
    EXPECT_EQ(peer.read(name, nothing).outcome().code(), Code::kNotFound);
    return faulted;
  });
  EXPECT_GT(errors, 0);
}

TEST_P(FailedAllocations, WhileAGrantIsRevokedLeaveItsPeerConnected) {
  const Agent owner(on_one_rail());
  const Peer peer = Agent(on_one_rail()).connect(owner.address());
  for_each_fault([&](uint64_t spared, uint64_t count) {
    const Grant grant = owner.expose("w", scattered({1000}, 1));
    peer.read("w", scattered({1000})).wait();
    const auto [faulted, outcome] =
        run_failing(spared, count, nullptr, [&](std::optional<Transfer>&) { grant.revoke(); });
    EXPECT_TRUE(outcome.ok()) << outcome.message();
    EXPECT_EQ(peer.read("w", {}).outcome().code(), Code::kNotFound);
    return faulted;
  });
}

TEST_P(FailedAllocations, LetNoWriteLandAfterARevoke) {
  const Agent owner(on_one_rail());
  const Agent initiator(on_one_rail());
  const TensorSet remote = scattered(bulk());
  const TensorSet local = scattered(bulk(), 1);
  std::optional<Peer> peer;
  for_each_fault([&](uint64_t spared, uint64_t count) {
    if (!peer || peer->read("w", {}).outcome().code() != Code::kNotFound) {
      peer = initiator.connect(owner.address());
    }
    const Grant grant = owner.expose("w", remote, true);
    const Transfer write = peer->prepare_write("w", local).run();
    const auto [faulted, outcome] =
        run_failing(spared, count, nullptr, [&](std::optional<Transfer>& transfer) {
          grant.revoke();
          if (test_device() == nullptr) std::ranges::fill(remote.bytes("t1"), std::byte{9});
          transfer = write;
        });
    // A write that waits for a device's stream may begin only after the revoke.
    EXPECT_THAT(outcome.code(), AnyOf(Code::kOk, Code::kRevoked, Code::kNotFound, Code::kResource,
                                      Code::kConnection))
        << outcome.message();
    if (test_device() == nullptr) {
      EXPECT_EQ(std::ranges::count(remote.bytes("t1"), std::byte{9}), 3);
    }
    return faulted;
  });
}

TEST_P(FailedAllocations, EndAConnectAndLeaveThePortListening) {
  const Agent owner(on_one_rail());
  const Agent initiator(on_one_rail());
  const Grant grant = owner.expose("w", scattered({1000}, 1));
  uint64_t errors = 0;
  const auto try_once = [&](uint64_t spared, uint64_t count) {
    std::optional<Peer> peer;
    const auto [faulted, outcome] = run_failing(spared, count, nullptr, [&](auto& /*transfer*/) {
      peer = initiator.connect(owner.address());
    });
    EXPECT_THAT(outcome.code(), AnyOf(Code::kOk, Code::kResource, Code::kConnection))
        << outcome.message();
    EXPECT_THAT(outcome.message(), ::testing::Not(HasSubstr(" within ")));
    errors += outcome.ok() ? 0 : 1;
    if (!peer) return faulted;
    // The target may yet fail to take the last stream, and then hangs up.
    const TensorSet local = scattered({1000});
    const Status read = peer->read("w", local).outcome();
    EXPECT_TRUE(read.ok() ? holds(local, 1) : faulted && read.code() == Code::kConnection)
        << read.message();
    return faulted;
  };
  // An emulated NIC takes too long to connect for every allocation.
  for_each_fault(try_once, in_guest() ? 7 : 1);
  EXPECT_GT(errors, 0);
  initiator.connect(owner.address()).read("w", scattered({1000})).wait();
  EXPECT_TRUE(eventually([&] { return owner.stats().peers_gone == owner.stats().peers_accepted; }));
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

TEST(Revoking, FencesAPeerThatKeepsItsLeaseThoughTheHeapHasRunOut) {
  AgentOptions hasty = options_for("tcp");
  hasty.revoke_timeout = 1ms;
  const Agent owner(hasty);
  const Grant grant = owner.expose("w", shaped({100}, 1));
  RoguePeer rogue(owner);
  const sockets::SliceHeader read{rogue.open("w"), sockets::SliceOpcode::kRead, 0, 0, {0, 8}};
  ASSERT_EQ(rogue.slice(read, "", 8).size(), 8);
  const Trial trial =
      run_failing(0, FailingHeap::kAll, nullptr, [&](auto& /*transfer*/) { grant.revoke(); });
  EXPECT_TRUE(trial.faulted && trial.outcome.ok());
  EXPECT_EQ(rogue.slice(read, "", 8), "");
}

TEST(Listeners, OneThatStartsWhileTheHeapHasRunOutListensOnceItIsBack) {
  const AgentOptions options = options_for("tcp");
  Loop loop("listening");
  const Event started;
  const Event admitted;
  const FailingHeap heap(0, FailingHeap::kAll, "listening");
  const auto listener = std::make_shared<Listener>(
      loop, options, [&](AuthenticatedSocket /*incoming*/, bool /*joins*/) { admitted.set(); });
  listener->start();
  loop.post([&] { started.set(); });
  started.wait();
  EXPECT_TRUE(FailingHeap::mend());
  EXPECT_NO_THROW(dial(listener->address(), SessionId::kNone, options));
  EXPECT_TRUE(eventually([&] { return admitted.done(); }));
  loop.post([&] { listener->close(); });
  loop.stop();
}

class CopyQueues : public SimulatedTest {};

TEST_F(CopyQueues, LeaveNothingRunningWhenTheHeapRunsOut) {
  const TensorSet source = shaped({1000}, 1);
  const TensorSet destination = pinned_like(source);
  const TensorSet other = pinned_like(source);
  const Plan plan = plan_copy(source.layout(), destination.layout());
  CopyQueue queue;
  // The stream's thread starts here, and so does not inherit the name of the thread whose
  // allocations fail.
  await(queue.copy(plan, source.memory(), other.memory()));
  const Duration usual = device().delay.exchange(20ms);
  uint64_t errors = 0;
  for (Trial trial{true, {}}; trial.faulted; ++errors) {
    std::thread([&] {
      ::pthread_setname_np(::pthread_self(), "copying");
      trial = run_failing(errors, FailingHeap::kAll, "copying", [&](auto& /*transfer*/) {
        await(queue.copy(plan, source.memory(), destination.memory()));
      });
    }).join();
    fill(destination, 9);
    await(queue.copy(plan, source.memory(), other.memory()));
    EXPECT_TRUE(holds(destination, 9)) << "after " << errors << " allocations";
  }
  device().delay = usual;
  EXPECT_GT(errors, 1);
}

TEST(TransferSpecs, OneThatHadNoMemoryToReorderTriesAgainOnItsNextRun) {
  const Agent owner(options_for("tcp"));
  const auto runtime = std::make_shared<Runtime>(options_for("tcp"));
  const auto connection = Connection::dial(runtime, Address::parse(owner.address()));
  connection->route().establish();
  const View by_rows = View::contiguous({}, {100, 100});
  const Lease lease{GrantId{1}, false, Layout({{"t0", by_rows}}), {}, {}, {}, {}, {}};
  TransferSpec order(Direction::kRead, "w",
                     TensorSet::allocate(Layout({{"t0", {{}, {100, 100}, {1, 100}}}})), {});

  rlimit usual{};
  ASSERT_EQ(::getrlimit(RLIMIT_AS, &usual), 0);
  uint64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const rlimit tight{pages * page_size() + 2 * kMiB, usual.rlim_max};
  ASSERT_EQ(::setrlimit(RLIMIT_AS, &tight), 0);
  TransferSpec::PlannedBatch first;
  const Status planned = attempt([&] { first = order.batch_for(lease, *connection); });
  ::setrlimit(RLIMIT_AS, &usual);
  EXPECT_TRUE(planned.ok()) << planned.message();
  EXPECT_EQ(first.reorder, nullptr);
  EXPECT_NE(order.batch_for(lease, *connection).reorder, nullptr);
  connection->close({Code::kCancelled, "the test has ended"});
  runtime->stop();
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
