// These tests check the transport's promises under faults, on every backend.

#include <algorithm>

#include "support/backend_test.hpp"
#include "support/child.hpp"
#include "support/data_hold.hpp"

namespace towline::test {
namespace {

using ::testing::AnyOf;
using ::testing::HasSubstr;

class Promises : public BackendTest {};

/// An owner and a peer whose data can be held up, with the grant "w" already open.
struct HeldPair {
  HeldPair(const AgentOptions& options, int64_t size)
      : remote(shaped({size}, 1)),
        local(shaped({size})),
        owner(DataHold::holdable(options)),
        // A direct copy has no moment at which it could be held up.
        initiator(without_ptrace([&] { return Agent(DataHold::holdable(options)); })),
        grant(owner.expose("w", remote, true)),
        data(options.backend, owner.address()),
        peer(without_ptrace([&] { return initiator.connect(data.address()); })) {
    peer.read("w", local, {.remote_rows = Dims{0}, .local_rows = Dims{0}}).wait();
  }

  TensorSet remote;
  TensorSet local;
  Agent owner;
  Agent initiator;
  Grant grant;
  DataHold data;
  Peer peer;
};

/// Sleeps long enough for bytes to land, if any still can.
void linger() { std::this_thread::sleep_for(in_guest() ? 2s : 200ms); }

// Done means landed.

TEST_P(Promises, AWriteToAFrozenPeerIsPendingOrWhole) {
  Child owner(options());
  ASSERT_EQ(owner.ask(text("expose w ", kLarge, " 0")), "ok");
  const Peer peer = Agent(options()).connect(owner.address());
  peer.write("w", shaped({kLarge}, 1)).wait();

  owner.freeze();
  const Transfer write = peer.write("w", shaped({kLarge}, 2));
  linger();
  // A NIC lands the bytes without help from its process. Bytes in a socket's buffer have not
  // landed.
  EXPECT_TRUE(uses_nic() || !write.done());
  owner.thaw();
  write.wait();
  // The notice is a separate transfer, so that waiting for it cannot hide a false success. It shows
  // ThreadSanitizer an ordering that otherwise runs only through this process.
  peer.write("w", {}, {.notice = ""}).wait();
  EXPECT_EQ(owner.ask("holds w 2"), "yes");
}

TEST_P(Promises, ANoticeNeverOvertakesItsData) {
  HeldPair pair(options(), 100'000);
  fill(pair.local, 2);
  pair.data.hold();
  const Transfer write = pair.peer.write("w", pair.local, {.notice = "step 7"});
  EXPECT_ERROR(pair.owner.next_notice(300ms), TimeoutError, "no notice");
  EXPECT_FALSE(write.done());
  pair.data.release();
  EXPECT_EQ(pair.owner.next_notice(60s), "step 7");
  EXPECT_TRUE(holds(pair.remote, 2));
  write.wait();
}

TEST_P(Promises, EmptyMissingAndFailedAreDistinct) {
  const Agent owner(options());
  const Grant grant = owner.expose("w", packed({0}), true);
  const Peer peer = Agent(options()).connect(owner.address());
  peer.write("w", packed({0}), {.notice = ""}).wait();
  EXPECT_EQ(owner.next_notice(0s), "");
  EXPECT_ERROR(peer.write("w", packed({0, 0}), {.notice = "x"}).wait(), NotFoundError, "'t1'");
  EXPECT_ERROR(owner.next_notice(0s), TimeoutError, "no notice");
}

// Ended means quiet.

TEST_P(Promises, AfterACancelOrADeadlineTheBufferIsSafeToReuse) {
  for (const bool by_deadline : {false, true}) {
    HeldPair pair(impatient(), kLarge);
    pair.data.hold();
    const Transfer read =
        pair.peer.read("w", pair.local, {.timeout = by_deadline ? Duration(200ms) : 1h});
    EXPECT_ERROR(read.wait(100ms), TimeoutError, "");
    if (!by_deadline) read.cancel();
    EXPECT_EQ(read.outcome().code(), by_deadline ? Code::kTimeout : Code::kCancelled);
    fill(pair.local, 9);
    pair.data.release();
    linger();
    EXPECT_TRUE(holds(pair.local, 9));
  }
}

TEST_P(Promises, ACancelledWriteNeverSendsTheBuffersNextContents) {
  HeldPair pair(impatient(), kLarge);
  fill(pair.local, 1);
  pair.data.hold();
  const Transfer write = pair.peer.write("w", pair.local);
  EXPECT_ERROR(write.wait(200ms), TimeoutError, "");
  write.cancel();
  fill(pair.local, 9);
  pair.data.release();
  linger();
  pair.grant.revoke();
  EXPECT_TRUE(holds(pair.remote, 1));
}

TEST_P(Promises, ACancelledWriteCannotLandOnTheNextOne) {
  if (backend() != "tcp" && backend() != "shm") GTEST_SKIP() << "a cancel waits for its slices";
  const auto make = [] { return without_ptrace([] { return Agent(options()); }); };
  const Agent owner = make();
  const TensorSet remote = shaped({100'000});
  const Grant grant = owner.expose("w", remote, true);
  Relay relay(owner.address());
  const Peer peer = without_ptrace([&] { return make().connect(relay.address()); });
  peer.write("w", shaped({100'000}, 1)).wait();

  relay.hold(true);
  const Transfer stale = peer.write("w", shaped({100'000}, 2), {.urgent = false});
  ASSERT_TRUE(eventually([&] { return relay.holds_data(); }));
  stale.cancel();
  const Transfer fresh = peer.write("w", shaped({100'000}, 3), {.urgent = true});
  linger();
  relay.release();
  fresh.wait();
  linger();
  grant.revoke();
  EXPECT_TRUE(holds(remote, 3));
}

TEST_P(Promises, ACancelSparesTheOtherTransfers) {
  HeldPair pair(options(), kLarge);
  const TensorSet before = shaped({kLarge});
  const TensorSet after = shaped({kLarge});
  const Transfer first = pair.peer.read("w", before);
  const Transfer doomed = pair.peer.read("w", pair.local);
  const Transfer last = pair.peer.read("w", after);
  first.wait();
  doomed.cancel();
  fill(pair.local, 9);
  last.wait();
  EXPECT_TRUE(holds(before, 1));
  EXPECT_TRUE(holds(after, 1));
  EXPECT_TRUE(holds(pair.local, 9));
}

TEST_P(Promises, AfterRevokeNoPeerWrites) {
  for (const bool frozen : {false, true}) {
    AgentOptions patient = options();
    if (!frozen) patient.revoke_timeout = 60s;
    const Agent owner(patient);
    const TensorSet memory = shaped({kLarge});
    const Grant grant = owner.expose("w", memory, true);
    Child writer(options());
    ASSERT_EQ(writer.ask(text("flood ", owner.address(), " w ", kLarge, " 1")), "ok");
    if (frozen) writer.freeze();
    grant.revoke();
    fill(memory, 9);
    writer.thaw();
    const std::string outcome = writer.ask("outcome");
    if (frozen) {
      EXPECT_THAT(outcome, HasSubstr("cannot write 'w' to " + owner.address()));
    } else {
      EXPECT_THAT(outcome, AnyOf(HasSubstr("revoked"), HasSubstr("nothing named 'w'")));
    }
    linger();
    EXPECT_TRUE(holds(memory, 9));
  }
}

TEST_P(Promises, AWriteThatIsHeldUpCannotLandAfterRevoke) {
  HeldPair pair(options(), kLarge);
  pair.data.hold();
  const Transfer write = pair.peer.write("w", pair.local);
  EXPECT_ERROR(write.wait(200ms), TimeoutError, "");
  pair.grant.revoke();
  fill(pair.remote, 9);
  pair.data.release();
  EXPECT_FALSE(write.outcome().ok());
  EXPECT_ERROR(pair.peer.read("w", pair.local).wait(), ConnectionError,
               "did not let go within 2 s");
  linger();
  EXPECT_TRUE(holds(pair.remote, 9));
}

TEST_P(Promises, AReadThatOverlapsRevokeFailsOrHoldsTheOldBytes) {
  AgentOptions patient = options();
  patient.revoke_timeout = 60s;
  const Agent owner(patient);
  const Peer peer = Agent(options()).connect(owner.address());
  const TensorSet remote = shaped({2 * kMiB});
  const TensorSet local = shaped({2 * kMiB});
  for (int round = 1; round <= 30; ++round) {
    fill(remote, round);
    const Grant grant = owner.expose("w", remote);
    const Transfer read = peer.read("w", local);
    std::this_thread::sleep_for(round * (in_guest() ? 5000us : 50us));
    grant.revoke();
    fill(remote, 0);
    const Status outcome = read.outcome();
    ASSERT_THAT(outcome.code(), AnyOf(Code::kOk, Code::kRevoked, Code::kNotFound));
    ASSERT_TRUE(!outcome.ok() || holds(local, round));
  }
}

TEST_P(Promises, AReadThroughALapsedLeaseNeverBringsTheNextContents) {
  AgentOptions hasty = options();
  hasty.revoke_timeout = 50ms;
  const Agent owner(hasty);
  Child reader(options());
  for (int round = 1; round <= (in_guest() ? 2 : 10); ++round) {
    const TensorSet memory =
        shaped({kLarge}, round)
            .packed(test_device() != nullptr ? test_location() : static_cast<Sharing>(round % 2));
    const Grant grant = owner.expose("w", memory);
    ASSERT_EQ(reader.ask(text("drain ", owner.address(), " w ", kLarge, " ", round)), "ok");
    std::this_thread::sleep_for(round * 500us);
    reader.freeze();
    grant.revoke();
    fill(memory, 99);
    reader.thaw();
    EXPECT_THAT(reader.ask("outcome"), HasSubstr("cannot read 'w' from " + owner.address()));
    // Bytes that UCX or a GPU copies through its own mapping cannot be stopped. The read only
    // fails.
    if (backend() != "ucx" && test_device() == nullptr) {
      EXPECT_EQ(reader.ask(text("leftovers ", round)), "clean");
    }
  }
}

TEST_P(Promises, HandlesCanBeDroppedInAnyOrder) {
  const Agent owner(options());
  const Grant grant = owner.expose("w", shaped({kMiB}, 1));
  std::array order{0, 1, 2, 3};
  do {
    auto agent = std::make_unique<Agent>(options());
    auto peer = std::make_unique<Peer>(agent->connect(owner.address()));
    auto tensors = std::make_unique<TensorSet>(shaped({kMiB}));
    auto transfer = std::make_unique<Transfer>(peer->read("w", *tensors));
    const std::weak_ptr<Allocation> memory = tensors->memory().spans()[0].owner;
    int endings = 0;
    transfer->on_end([&](const Status& /*outcome*/) { ++endings; });
    for (const int which : order) {
      if (which == 0) agent = nullptr;
      if (which == 1) peer = nullptr;
      if (which == 2) tensors = nullptr;
      if (which == 3) transfer = nullptr;
    }
    ASSERT_EQ(endings, 1);
    ASSERT_TRUE(memory.expired());
  } while (std::ranges::next_permutation(order).found);
}

// Nothing waits forever.

TEST_P(Promises, AKilledPeerIsNamedAndItsSuccessorWorks) {
  const Agent agent(impatient());
  std::vector<TensorSet> locals;  // Reads that are under way together must not share memory.
  while (locals.size() < 8) locals.push_back(shaped({kLarge}));
  const TensorSet& local = locals.front();
  AgentOptions same_port = options();
  size_t descriptors = 0;
  for (int life = 1; life <= 2; ++life) {
    {
      Child owner(same_port);
      same_port.listen = owner.address();
      ASSERT_EQ(owner.ask(text("expose w ", kLarge, " ", life)), "ok");
      const Peer peer = agent.connect(owner.address());
      peer.read("w", local).wait();
      EXPECT_TRUE(holds(local, life));

      std::vector<Transfer> reads;
      while (reads.size() < locals.size()) reads.push_back(peer.read("w", locals[reads.size()]));
      owner.kill();
      // This keeps reading, in case all the reads above ended before the kill.
      const auto read_on = [&] {
        for (size_t count = 0; count < 1000; ++count) {
          reads.back().wait(60s);
          reads.back() = peer.read("w", locals.back());
        }
      };
      EXPECT_ERROR(read_on(), ConnectionError, "from " + owner.address());
      EXPECT_TRUE(eventually([&] { return std::ranges::all_of(reads, &Transfer::done); }));
      EXPECT_FALSE(peer.connected());
      EXPECT_ERROR(peer.read("w", local).wait(0s), ConnectionError, owner.address());
    }
    if (life == 1) {
      linger();
      descriptors = open_descriptors().size();
    }
  }
  EXPECT_TRUE(eventually([&] { return open_descriptors().size() == descriptors; }));
}

TEST_P(Promises, AnOwnerOutlivesAWriterThatIsKilledOrFrozen) {
  const Agent owner(impatient());
  const TensorSet memory = shaped({kLarge});
  Grant grant = owner.expose("w", memory, true);
  const Peer bystander = Agent(options()).connect(owner.address());
  bystander.write("w", shaped({kLarge}, 1)).wait();
  const size_t descriptors = open_descriptors().size();
  for (const bool frozen : {false, true}) {
    Child writer(options());
    ASSERT_EQ(writer.ask(text("flood ", owner.address(), " w ", kLarge, " 2")), "ok");
    frozen ? writer.freeze() : writer.kill();
    EXPECT_TRUE(eventually([&] { return open_descriptors().size() == descriptors + 1; }));
    grant.revoke();  // Until the revoke, the write that failed may still land.
    grant = owner.expose("w", memory, true);
    bystander.write("w", shaped({kLarge}, 3)).wait();
    writer.thaw();
    linger();
    EXPECT_TRUE(holds(memory, 3));
  }
}

TEST_P(Promises, AnOwnerThatFreezesInMidTransferIsNamed) {
  Child owner(options());
  ASSERT_EQ(owner.ask(text("expose w ", kLarge, " 1")), "ok");
  const Peer peer = Agent(impatient()).connect(owner.address());
  const Prepared write = peer.prepare_write("w", shaped({kLarge}, 1));
  const Transfer first = write.run({.notice = ""});
  owner.freeze();
  EXPECT_ERROR(write.run({.notice = ""}).wait(60s), ConnectionError,
               owner.address() + ": the peer was silent for");
  EXPECT_TRUE(eventually([&] { return first.done(); }));
}

TEST_P(Promises, AFrozenPeerIsNamed) {
  Child owner(options());
  ASSERT_EQ(owner.ask("expose w 8 1"), "ok");
  const Peer peer = Agent(impatient()).connect(owner.address());
  owner.freeze();
  const Transfer read = peer.read("w", shaped({8}));
  EXPECT_ERROR(read.wait(60s), ConnectionError, owner.address() + ": the peer was silent for");
}

TEST_P(Promises, ACutDataPathIsNamedThoughControlIsAlive) {
  HeldPair pair(impatient(), 1000);
  pair.data.hold();
  EXPECT_ERROR(pair.peer.read("w", pair.local).wait(60s), ConnectionError, pair.data.address());
}

TEST_P(Promises, AnIdlePeerIsNotTakenForDead) {
  HeldPair pair(impatient(), 1000);
  std::this_thread::sleep_for(2 * impatient().peer_timeout);
  pair.peer.read("w", pair.local).wait();
  EXPECT_TRUE(holds(pair.local, 1));
}

TEST_P(Promises, ClosingEndsEveryWait) {
  HeldPair pair(options(), kLarge);
  pair.data.hold();
  const Transfer moving = pair.peer.read("w", pair.local);
  const Transfer gated = pair.peer.read("w", pair.local, {.after = Event()});
  const std::jthread listener(
      [&] { EXPECT_ERROR(pair.initiator.next_notice(), CancelledError, "closed"); });
  pair.initiator.close();
  EXPECT_ERROR(moving.wait(0s), CancelledError, "the agent was closed");
  EXPECT_ERROR(gated.wait(0s), CancelledError, "the agent was closed");
  EXPECT_ERROR(pair.initiator.connect(pair.owner.address()), CancelledError, "closed");
}

// Without the token, nothing is reachable.

TEST_P(Promises, AWrongTokenIsRefused) {
  const Agent owner(options());
  AgentOptions stranger = options();
  stranger.token = "guess";
  EXPECT_ERROR(Agent(stranger).connect(owner.address()), AccessError, "refused the token");
  EXPECT_TRUE(Agent(options()).connect(owner.address()).connected());
}

// No silent slow path.

TEST_P(Promises, AutoTakesWhatThePeerInsistsOnAndSaysSo) {
  const Agent owner(options());
  const Agent automatic(options_for("auto"));
  if (backend() == "ucx" || backend() == "libfabric") {
    EXPECT_ERROR(automatic.connect(owner.address()), MismatchError,
                 text("backend is ", backend(), ", not tcp"));
    EXPECT_ERROR(owner.connect(automatic.address()), MismatchError,
                 "backend is auto, not " + backend());
    return;
  }
  const Peer peer = automatic.connect(owner.address());
  EXPECT_EQ(peer.backend(), backend());
  EXPECT_THAT(peer.route(), ::testing::StartsWith(backend() + ", "));
  EXPECT_EQ(peer.route().find("(no shm: ") == std::string::npos, backend() == "shm");
}

ON_EVERY_BACKEND(Promises);
ON_DEVICES(Promises, "shm_simulated", "tcp_simulated", "verbs_gpudirect");

}  // namespace
}  // namespace towline::test
