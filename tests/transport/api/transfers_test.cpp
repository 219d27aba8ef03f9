// These tests check what every backend must be able to move.

#include <algorithm>
#include <numeric>
#include <random>

#include "support/backend_test.hpp"

namespace towline::test {
namespace {

class Transfers : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (IsSkipped() || HasFailure()) return;
    owner_ = std::make_unique<Agent>(options());
    reader_ = std::make_unique<Agent>(options());
    peer_ = std::make_unique<Peer>(reader_->connect(owner_->address()));
  }

  std::unique_ptr<Agent> owner_;
  std::unique_ptr<Agent> reader_;
  std::unique_ptr<Peer> peer_;
};

TEST_P(Transfers, BetweenArenasAndScatteredTensorsBothWays) {
  const std::vector<int64_t> sizes{1, 0, 4097, 3 * kMiB + 1, 65'536, 65'537, 0, 255};
  uint64_t seed = 0;
  for (const auto make_remote : {packed, scattered}) {
    for (const auto make_local : {packed, scattered}) {
      const TensorSet remote = make_remote(sizes, ++seed);
      const TensorSet local = make_local(sizes, 0);
      const Grant grant = owner_->expose("w", remote, true);
      peer_->read("w", local).wait();
      EXPECT_TRUE(holds(local, seed));
      fill(local, ++seed);
      peer_->write("w", local).wait();
      EXPECT_TRUE(holds(remote, seed));
    }
  }
  EXPECT_EQ(peer_->backend(), backend());
  EXPECT_EQ(reader_->stats().transfers_done, 8);
}

TEST_P(Transfers, ThousandsOfSmallTensors) {
  std::vector<int64_t> sizes(3000);
  std::mt19937 random(4);
  for (int64_t& size : sizes) size = static_cast<int64_t>(random() % 3000);
  const TensorSet remote = scattered(sizes, 1);
  const TensorSet local = scattered(sizes);
  const Grant grant = owner_->expose("w", remote, true);
  peer_->read("w", local).wait();
  EXPECT_TRUE(holds(local, 1));
  fill(local, 2);
  peer_->write("w", local).wait();
  EXPECT_TRUE(holds(remote, 2));
}

TEST_P(Transfers, ScatteredRowsLandExactly) {
  constexpr int64_t kRows = 4000;
  constexpr int64_t kRow = 520;
  const TensorSet remote = shaped({kRows, kRow}, 1);
  const TensorSet local = shaped({kRows, kRow});
  const Grant grant = owner_->expose("kv", remote, true);
  std::mt19937 random(5);
  const auto pick = [&] {
    Dims rows(kRows);
    std::iota(rows.begin(), rows.end(), 0);
    std::ranges::shuffle(rows, random);
    rows.resize(kRows * 3 / 4);
    return rows;
  };
  const Dims theirs = pick();
  const Dims mine = pick();
  const auto expected_after = [&](const TensorSet& from, const Dims& from_rows, const TensorSet& to,
                                  const Dims& to_rows) {
    const std::array both{on_host(from), on_host(to)};
    const std::span source = both[0].bytes("t0");
    std::vector<std::byte> expected(both[1].bytes("t0").begin(), both[1].bytes("t0").end());
    for (size_t i = 0; i < to_rows.size(); ++i) {
      std::copy_n(&source[from_rows[i] * kRow], kRow, &expected[to_rows[i] * kRow]);
    }
    return expected;
  };

  auto expected = expected_after(remote, theirs, local, mine);
  peer_->read("kv", local, {.remote_rows = theirs, .local_rows = mine}).wait();
  EXPECT_TRUE(std::ranges::equal(on_host(local).bytes("t0"), expected));

  fill(local, 2);
  expected = expected_after(local, mine, remote, theirs);
  peer_->write("kv", local, {.remote_rows = theirs, .local_rows = mine}).wait();
  EXPECT_TRUE(std::ranges::equal(on_host(remote).bytes("t0"), expected));
}

TEST_P(Transfers, ManyAtOnceFromManyThreads) {
  const Grant grant = owner_->expose("w", shaped({70'000}, 1));
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      std::vector<std::pair<TensorSet, Transfer>> started;
      for (int i = 0; i < 40; ++i) {
        const TensorSet local = shaped({70'000});
        started.emplace_back(local, peer_->read("w", local));
      }
      for (const auto& [local, transfer] : started) {
        EXPECT_EQ(transfer.outcome().message(), "");
        EXPECT_TRUE(holds(local, 1));
      }
    });
  }
}

TEST_P(Transfers, BothSidesDialAtOnce) {
  const Grant first = owner_->expose("w", shaped({kMiB}, 1));
  const Grant second = reader_->expose("w", shaped({kMiB}, 2));
  const auto read_from = [](const Agent& self, const Agent& other, uint64_t seed) {
    const TensorSet local = shaped({kMiB});
    EXPECT_EQ(self.connect(other.address()).read("w", local).outcome().message(), "");
    EXPECT_TRUE(holds(local, seed));
  };
  const std::jthread other([&] { read_from(*owner_, *reader_, 2); });
  read_from(*reader_, *owner_, 1);
}

TEST_P(Transfers, NothingMovesBeforeTheGateOpens) {
  const TensorSet remote = shaped({1000});
  const TensorSet local = shaped({1000}, 1);
  const TensorSet echo = shaped({1000});
  const Event ready;
  const Transfer write = peer_->write("w", local, {.after = ready});
  const Transfer read = peer_->read("w", echo, {.after = write});
  const Grant grant = owner_->expose("w", remote, true);
  EXPECT_ERROR(read.wait(100ms), TimeoutError, "still pending");
  EXPECT_TRUE(holds(remote, 0));

  fill(local, 2);
  ready.set();
  read.wait();
  EXPECT_TRUE(holds(echo, 2));
}

TEST_P(Transfers, AGateThatFailsOrNeverOpensFailsWhatFollows) {
  const Grant grant = owner_->expose("w", shaped({8}, 1));
  const TensorSet local = shaped({8});
  const Transfer first = peer_->read("w", local, {.after = Event(), .timeout = 50ms});
  const Transfer second = peer_->read("w", local, {.after = first});
  EXPECT_ERROR(second.wait(), TimeoutError, "its `after` failed");
  EXPECT_TRUE(holds(local, 0));
}

TEST_P(Transfers, RefusalsComeBeforeAnyByteAndSpareTheLink) {
  const TensorSet remote = packed({8, 16}, 1);
  const Grant grant = owner_->expose("w", remote);
  const TensorSet wrong = packed({8, 17});
  EXPECT_ERROR(peer_->read("x", wrong).wait(), NotFoundError, "exposes nothing named 'x'");
  EXPECT_ERROR(peer_->read("w", wrong).wait(), MismatchError, "tensor 't1': its shape is [16]");
  EXPECT_ERROR(peer_->read("w", shaped({8}, 0, "int8")).wait(), MismatchError, "its dtype");
  EXPECT_ERROR(peer_->read("w", packed({8, 16, 1})).wait(), NotFoundError, "no tensor 't2'");
  EXPECT_ERROR(peer_->write("w", packed({8, 16})).wait(), AccessError, "read-only");
  EXPECT_TRUE(holds(wrong, 0));
  EXPECT_TRUE(holds(remote, 1));

  const TensorSet subset = packed({8});
  peer_->read("w", subset).wait();
  EXPECT_TRUE(holds(subset, 1));
}

/// Returns a matrix of zeros that is stored column by column.
TensorSet by_columns(int64_t rows, int64_t columns) {
  const View view{DType::named("float64"), {rows, columns}, {1, rows}};
  return {std::make_shared<const Layout>(std::vector<Layout::Entry>{{"t0", view}}),
          shaped({columns, rows}, 0, "float64").memory()};
}

/// Returns true if a matrix holds the values that `fill` gives a row-major matrix.
bool holds_by_rows(const TensorSet& matrix, uint64_t seed) {
  const TensorSet rows = shaped(matrix.layout().entries()[0].view.shape, 0, "float64");
  matrix.copy_to(rows);
  return holds(rows, seed);
}

TEST_P(Transfers, TransposesBothWays) {
  for (const int64_t rows : {9, 901}) {
    const TensorSet remote = shaped({rows, 700}, 1, "float64");
    const TensorSet local = by_columns(rows, 700);
    const Grant grant = owner_->expose("w", remote, true);
    peer_->read("w", local).wait();
    EXPECT_TRUE(holds_by_rows(local, 1));
    fill(remote, 0);
    peer_->write("w", local).wait();
    EXPECT_TRUE(holds(remote, 1));
  }
}

TEST_P(Transfers, TransposesThatAreStoppedAreQuietAndFreeTheirTurns) {
  const TensorSet remote = shaped({901, 700}, 1, "float64");
  const TensorSet first = by_columns(901, 700);
  const TensorSet second = by_columns(901, 700);
  for (const bool revokes : {true, false}) {
    const Grant grant = owner_->expose("w", remote);
    const Prepared read = peer_->prepare_read("w", first);
    const Transfer running = read.run();
    const Transfer waiting = peer_->read("w", second);
    if (revokes) grant.revoke();
    waiting.cancel();
    running.cancel();
    const TensorSet stopped = TensorSet::of_bytes(first.memory());
    fill(stopped, 9);
    if (revokes) continue;
    peer_->read("w", second).wait();
    EXPECT_TRUE(holds_by_rows(second, 1));
    EXPECT_TRUE(holds(stopped, 9));
  }
}

TEST_P(Transfers, ANameMeansItsNewestGrant) {
  for (int64_t round = 1; round <= 20; ++round) {
    const Grant grant = owner_->expose("w", shaped({round}, round));
    const TensorSet local = shaped({round});
    peer_->read("w", local).wait();
    ASSERT_TRUE(holds(local, round));
  }
  EXPECT_ERROR(peer_->read("w", shaped({20})).wait(), NotFoundError, "'w'");
}

TEST_P(Transfers, ADroppedTransferRunsOnAndHoldsItsMemory) {
  const TensorSet remote = shaped({kLarge});
  const Grant grant = owner_->expose("w", remote, true);
  reader_->connect(owner_->address()).write("w", shaped({kLarge}, 1), {.notice = "sent"});
  EXPECT_EQ(owner_->next_notice(60s), "sent");
  EXPECT_TRUE(holds(remote, 1));
}

TEST_P(Transfers, ACallbackThatThrowsHoldsUpNeitherOtherCallbacksNorLaterTransposes) {
  const Agent owner(options());
  const Grant grant = owner.expose("w", shaped({40, 40}, 1));
  const Peer peer = Agent(options()).connect(owner.address());
  const View by_columns{{}, {40, 40}, {1, 40}};
  const TensorSet local = TensorSet::allocate(Layout({{"t0", by_columns}}), test_location());
  // There are more rounds than the buffer for reordering has slots.
  for (int round = 0; round < 6; ++round) {
    const Event gate;
    const Event called;
    const Transfer read = peer.read("w", local, {.after = gate});
    read.on_end([](const Status& /*outcome*/) { throw std::runtime_error("on purpose"); });
    read.on_end([called](const Status& outcome) { called.set(outcome); });
    gate.set();
    called.wait(60s);
  }
  const TensorSet by_rows = shaped({40, 40});
  local.copy_to(by_rows);
  EXPECT_TRUE(holds(by_rows, 1));
}

ON_EVERY_BACKEND(Transfers);
ON_DEVICES(Transfers, "shm_simulated", "tcp_simulated", "ucx_simulated", "verbs_simulated",
           "verbs_gpudirect", "tcp_standin");

}  // namespace
}  // namespace towline::test
