// These tests cover prepared transfers, checksums and urgency, on every backend.

#include <sys/mman.h>

#include <algorithm>

#include "support/backend_test.hpp"
#include "support/child.hpp"
#include "support/heap_calls.hpp"
#include "support/relay.hpp"

namespace towline::test {
namespace {

class Features : public BackendTest {};

TEST_P(Features, APreparedTransferMovesTheBytesOfEachMoment) {
  const TensorSet remote = packed({3 * kMiB, 5});
  const TensorSet local = scattered({3 * kMiB, 5});
  const Agent owner(options());
  const Agent initiator(options());
  const Grant grant = owner.expose("w", remote, true);
  const Prepared read = initiator.connect(owner.address()).prepare_read("w", local);
  const Prepared write = initiator.connect(owner.address()).prepare_write("w", local);
  EXPECT_EQ(initiator.stats().transfers_done, 0);
  for (int seed = 1; seed < 7; seed += 2) {
    fill(remote, seed);
    read.run().wait();
    EXPECT_TRUE(holds(local, seed));
    const Event ready;
    const Transfer gated = write.run({.notice = "sent", .after = ready, .timeout = 60s});
    fill(local, seed + 1);
    ready.set();
    EXPECT_EQ(owner.next_notice(60s), "sent");
    EXPECT_TRUE(holds(remote, seed + 1));
    gated.wait();
  }
}

TEST_P(Features, APreparedTransferFollowsItsGrantsName) {
  AgentOptions patient = options();
  patient.revoke_timeout = 1h;
  const Agent owner(patient);
  const Peer peer = Agent(options()).connect(owner.address());
  const TensorSet local = packed({1000});
  EXPECT_ERROR(peer.prepare_read("w", local), NotFoundError, "nothing named 'w'");
  Grant grant = owner.expose("w", packed({1000}, 1));
  EXPECT_ERROR(peer.prepare_write("w", local), AccessError, "read-only");
  const Prepared read = peer.prepare_read("w", local);
  EXPECT_TRUE(holds(local, 0));

  grant.revoke();
  EXPECT_ERROR(read.run().wait(), NotFoundError, "nothing named 'w'");
  const Layout shifted({{"t0", View::contiguous({}, {1000}, 512)}});
  const TensorSet moved = TensorSet::allocate(Layout(shifted.entries()));
  fill(moved, 2);
  grant = owner.expose("w", moved);
  read.run().wait();
  EXPECT_TRUE(holds(local, 2));
  grant.revoke();
  grant = owner.expose("w", packed({999}, 3));
  EXPECT_ERROR(read.run().wait(), MismatchError, "its shape is [999]");
}

TEST_P(Features, ARepeatDoesNotCallTheHeap) {
  if (TOWLINE_SANITIZED) GTEST_SKIP() << "a sanitizer has a heap of its own";
  if (test_device() != nullptr) GTEST_SKIP() << "that is promised of host memory only";
  Child owner(options());
  ASSERT_EQ(owner.ask("expose a-grant-with-a-long-name 3000000 1"), "ok");
  const Peer peer = Agent(options()).connect(owner.address());
  const TensorSet local = shaped({3'000'000});
  Dims rows;
  for (int64_t row = 0; row < 300; ++row) rows.push_back(row * 7);
  const std::array prepared{
      peer.prepare_read("a-grant-with-a-long-name", local),
      peer.prepare_write("a-grant-with-a-long-name", local, {.urgent = false}),
      peer.prepare_read("a-grant-with-a-long-name", local, {rows, rows})};
  const auto heap_calls_in_a_round = [&] {
    return heap_calls_during([&] {
      for (const Prepared& transfer : prepared) transfer.run({.timeout = 60s}).wait();
    });
  };
  EXPECT_GT(heap_calls_in_a_round(), 0) << "the first round shows that calls are counted";
  // Pools grow to the most that was ever in flight, which depends on timing.
  int quiet_rounds = 0;
  for (int round = 0; round < 100 && quiet_rounds < 10; ++round) {
    quiet_rounds = heap_calls_in_a_round() == 0 ? quiet_rounds + 1 : 0;
  }
  EXPECT_EQ(quiet_rounds, 10);
  EXPECT_TRUE(holds(local, 1));
}

TEST_P(Features, ChecksumsPassWhatLandedWell) {
  const std::vector<int64_t> sizes{17 * kMiB, 0, 3, 70'000};
  const TensorSet remote = scattered(sizes, 1);
  const TensorSet local = packed(sizes);
  const Agent owner(options());
  const Grant grant = owner.expose("w", remote, true);
  const Peer peer = Agent(options()).connect(owner.address());
  peer.read("w", local, {.checksum = true}).wait();
  EXPECT_TRUE(holds(local, 1));
  fill(local, 2);
  peer.write("w", local, {.notice = "checked", .checksum = true}).wait();
  EXPECT_EQ(owner.next_notice(0s), "checked");
  EXPECT_TRUE(holds(remote, 2));
  peer.write("w", {}, {.checksum = true}).wait();
}

TEST_P(Features, ChecksumsCatchMemoryThatDoesNotKeepItsBytes) {
  if (test_device() != nullptr) GTEST_SKIP() << "a device's pages cannot be remapped here";
  // The second half is the same pages as the first.
  const TensorSet faulty = shaped({2 * 256 * kKiB});
  const Descriptor file(::memfd_create("half", MFD_CLOEXEC));
  ASSERT_EQ(::ftruncate(file.get(), 256 * kKiB), 0);
  for (const uint64_t half : {0, 1}) {
    ASSERT_NE(::mmap(&faulty.bytes("t0")[half * 256 * kKiB], 256 * kKiB, PROT_READ | PROT_WRITE,
                     MAP_SHARED | MAP_FIXED, file.get(), 0),
              MAP_FAILED);
  }
  const Agent owner(options());
  const Grant grant = owner.expose("w", faulty, true);
  const Peer peer = Agent(options()).connect(owner.address());
  const TensorSet local = shaped({2 * 256 * kKiB}, 1);
  peer.write("w", local).wait();
  EXPECT_ERROR(peer.write("w", local, {.notice = "no", .checksum = true}).wait(), ChecksumError,
               "checksums differ");
  EXPECT_ERROR(owner.next_notice(0s), TimeoutError, "no notice");
}

TEST_P(Features, ASmallReadPassesASaturatingPull) {
  const Agent owner(options());
  const Grant weights = owner.expose("weights", shaped({kLarge}, 1));
  const Grant cache = owner.expose("kv", shaped({64 * kKiB}, 2));
  const Peer peer = Agent(options()).connect(owner.address());
  const TensorSet pages = shaped({64 * kKiB});
  const Prepared fetch = peer.prepare_read("kv", pages);
  std::vector<Prepared> blocks;
  while (blocks.size() < 8) blocks.push_back(peer.prepare_read("weights", shaped({kLarge})));

  std::vector<Transfer> pull;
  while (pull.size() < 4000) pull.push_back(blocks[pull.size() % blocks.size()].run());
  pull.front().wait();
  fetch.run().wait();
  EXPECT_FALSE(pull.back().done());
  EXPECT_TRUE(holds(pages, 2));
  peer.close();
}

ON_EVERY_BACKEND(Features);
ON_DEVICES(Features, "tcp_simulated");

/// These tests run on the backends whose bytes a relay can see.
class Relayed : public BackendTest {
 protected:
  const TensorSet remote_ = shaped({kLarge}, 1);
  const TensorSet local_ = shaped({kLarge});
  const Agent owner_ = without_ptrace([] { return Agent(options()); });
  const Grant grant_ = owner_.expose("w", remote_, true);
  Relay relay_{owner_.address()};
  const Peer peer_ = without_ptrace([&] { return Agent(options()).connect(relay_.address()); });
};

TEST_P(Relayed, AChecksumCatchesAFlippedBit) {
  relay_.flip_a_bit();
  peer_.read("w", local_).wait();
  EXPECT_FALSE(holds(local_, 1)) << "without a checksum it goes unnoticed";

  relay_.flip_a_bit();
  EXPECT_ERROR(peer_.read("w", local_, {.checksum = true}).wait(), ChecksumError, "differ");
  peer_.read("w", local_, {.checksum = true}).wait();
  EXPECT_TRUE(holds(local_, 1));

  relay_.flip_a_bit();
  EXPECT_ERROR(peer_.write("w", local_, {.checksum = true}).wait(), ChecksumError, "differ");
}

// On tcp the sockets hold the target's own pages, and the reader hears of neither the recall nor
// the fence.
TEST_P(Relayed, SplicedPagesThatWereReusedDoNotPassForTheOldOnes) {
  AgentOptions hasty = options();
  hasty.revoke_timeout = 50ms;
  const Agent owner(hasty);
  const TensorSet memory = shaped({80 * kKiB}, 1);
  const Grant grant = owner.expose("w", memory);
  Relay relay(owner.address());
  const Peer peer = without_ptrace([&] { return Agent(options()).connect(relay.address()); });
  const TensorSet local = shaped({80 * kKiB});
  const Prepared prepared = peer.prepare_read("w", local, {.urgent = false});

  relay.hold_answers();
  const Transfer read = prepared.run();
  EXPECT_TRUE(eventually([&] { return relay.holds_data(); }));
  grant.revoke();
  fill(memory, 2);
  relay.hold_answers(true);
  const Status outcome = read.outcome();
  EXPECT_TRUE(outcome.ok() ? holds(local, 1) : outcome.code() == Code::kConnection);
}

TEST_P(Relayed, AnUrgentReadWaitsForNoBulkSliceAtAll) {
  relay_.hold(true);
  const Transfer pull = peer_.read("w", shaped({kLarge}));
  EXPECT_ERROR(pull.wait(100ms), TimeoutError, "");
  peer_.read("w", local_, {.urgent = true}).wait(60s);
  EXPECT_TRUE(holds(local_, 1));
  EXPECT_FALSE(pull.done());
  relay_.release();
  pull.wait();
}

INSTANTIATE_TEST_SUITE_P(, Relayed, ::testing::Values("shm", "tcp"), name_of_backend);

}  // namespace
}  // namespace towline::test
