// These tests cover odd memory, odd addresses and long use, on every backend.

#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include <towline/common/system.hpp>

#include "support/backend_test.hpp"

namespace towline::test {
namespace {

class Endurance : public BackendTest {
 protected:
  /// Returns true if the backend registers memory.
  static bool registers() { return backend() != "shm" && backend() != "tcp"; }
  /// Returns how often to repeat a step. A simulated device gets fewer rounds, since each of its
  /// steps has a delay.
  static int rounds(int full) {
    if (test_device() != nullptr) return full / 100;
    // A fifth of the rounds still shows a leak of one allocation in each.
    return environment("TOWLINE_TEST_EVERY_REPEAT").empty() ? std::min(full / 5, repeats(full))
                                                            : full;
  }
};

/// Returns one byte tensor "t0" with `rows` rows of 1 MiB. All rows but the last are the same
/// memory.
TensorSet folded(int64_t rows, const TensorSet& most, const TensorSet& last) {
  std::vector<Span> spans(rows - 1, most.memory().spans()[0]);
  spans.push_back(last.memory().spans()[0]);
  return {std::make_shared<Layout>(
              std::vector<Layout::Entry>{{"t0", View::contiguous({}, {rows, kMiB})}}),
          Memory(std::move(spans))};
}

/// Maps new pages at the addresses of `place`, and returns them under a new allocation.
TensorSet remapped(const TensorSet& place) {
  const Span& span = place.memory().spans()[0];
  EXPECT_EQ(::mmap(span.data, span.size, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
            span.data);
  return {place.shared_layout(),
          Memory(std::make_shared<Allocation>(span.data, span.size, nullptr))};
}

// The next tests are about registration.

TEST_P(Endurance, TheSameTensorTwiceOverlappingViewsAndAnEmptyOne) {
  const auto views = std::make_shared<Layout>(
      std::vector<Layout::Entry>{{"whole", View::contiguous({}, {200'000})},
                                 {"again", View::contiguous({}, {200'000})},
                                 {"overlap", View::contiguous({}, {200'000}, 100'000)},
                                 {"empty", View::contiguous({}, {0})}});
  const TensorSet remote = shaped({300'000}, 1);
  const TensorSet local = shaped({300'000});
  const Agent owner(options());
  const Grant first = owner.expose("views", {views, remote.memory()});
  const Grant second = owner.expose("plain", remote, true);
  const Peer peer = Agent(options()).connect(owner.address());
  peer.read("views", {views, local.memory()}).wait();
  EXPECT_TRUE(holds(local, 1));
  first.revoke();
  fill(local, 2);
  peer.write("plain", local).wait();
  EXPECT_TRUE(holds(remote, 2));
}

TEST_P(Endurance, OtherPagesAtTheSameAddressAreNotTakenForTheOld) {
  if (test_device() != nullptr) GTEST_SKIP() << "for a device, see Adopted";
  const Agent owner(options());
  const Peer peer = Agent(options()).connect(owner.address());
  const TensorSet there = shaped({kMiB});
  const TensorSet here = shaped({kMiB});
  for (int round = 1; round <= 3; ++round) {
    const TensorSet remote = remapped(there);
    const TensorSet local = remapped(here);
    fill(remote, round);
    const Grant grant = owner.expose("w", remote);
    peer.read("w", local).wait();
    EXPECT_TRUE(holds(local, round));
  }
}

TEST_P(Endurance, SplitsAtEachLimit) {
  AgentOptions capped = options();
  capped.max_region_size = kMiB;
  capped.max_message_size = 64 * kKiB;
  if (backend() == "verbs") capped.nic = "rxe0";
  const Agent owner(capped);
  capped.max_region_size = kMiB - 1000;
  const Agent initiator(capped);
  const TensorSet remote = shaped({3 * kMiB + 1}, 1);
  const TensorSet local = shaped({3 * kMiB + 1});
  const Grant grant = owner.expose("w", remote, true);
  const Peer peer = initiator.connect(owner.address());
  const uint64_t before = owner.stats().registrations;
  peer.read("w", local).wait();
  EXPECT_TRUE(holds(local, 1));
  EXPECT_EQ(owner.stats().registrations - before, registers() ? 4 : 0);
  EXPECT_EQ(initiator.stats().registrations, registers() ? 4 : 0);
  // On verbs, one request gathers from both sides of a local region's end.
  const int for_each_region = backend() == "verbs" ? 16 : 17;
  EXPECT_EQ(initiator.stats().work_requests, registers() ? 3 * for_each_region + 1 : 0);
  fill(local, 2);
  peer.write("w", local).wait();
  EXPECT_TRUE(holds(remote, 2));
}

TEST_P(Endurance, ManyCyclesLeakNothing) {
  const Agent owner(options());
  const Peer peer = Agent(options()).connect(owner.address());
  const auto cycle = [&](int times) {
    for (int round = 1; round <= times; ++round) {
      const Grant grant = owner.expose("w", shaped({64}, round));
      const TensorSet local = shaped({64});
      peer.read("w", local).wait();
      ASSERT_TRUE(holds(local, round));
    }
  };
  cycle(200);
  const size_t descriptors = open_descriptors().size();
  const uint64_t heap = ::mallinfo2().uordblks;
  const uint64_t mapped = process_status("VmData");
  const uint64_t pinned = process_status("VmPin");
  cycle(rounds(100'000));
  EXPECT_EQ(open_descriptors().size(), descriptors);
  EXPECT_TRUE(eventually([&] { return process_status("VmPin") <= pinned + 64; }));
  // A sanitizer keeps freed memory aside, and finds leaks by itself.
  if (TOWLINE_SANITIZED) return;
  EXPECT_LT(::mallinfo2().uordblks, heap + 128 * kKiB);
  // A simulated device's streams are threads, whose stacks come and go.
  if (test_device() != nullptr) return;
  EXPECT_LT(process_status("VmData"), mapped + 2048);
}

TEST_P(Endurance, APlainUserNeedsNoLockedMemoryOrIsToldTheLimit) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto as_plain_user = [&] {
    const rlimit limit{8 * kMiB, 8 * kMiB};
    if (::setrlimit(RLIMIT_MEMLOCK, &limit) != 0 && errno != EPERM) std::abort();
    if (::getuid() == 0 && ::setuid(65'534) != 0) std::abort();
    const TensorSet local = shaped({16 * kMiB});
    const Status outcome = attempt([&] {
      const Agent owner(options());
      const Grant grant = owner.expose("w", shaped({16 * kMiB}, 1));
      Agent(options()).connect(owner.address()).read("w", local).wait();
    });
    std::cerr << (holds(local, 1) ? "it landed" : outcome.message());
    std::_Exit(0);
  };
  EXPECT_EXIT(as_plain_user(), ::testing::ExitedWithCode(0),
              uses_nic() ? "cannot register [0-9.]+ MiB.* the locked-memory limit is 8.0 MiB"
                         : "it landed");
}

// The next tests are about taking a wrong or wasteful path.

TEST_P(Endurance, OverIpv6AndOnASecondAddress) {
  for (const std::string host : {"127.0.0.2", "[::1]"}) {
    AgentOptions placed = options();
    placed.listen = host + ":0";
    std::optional<Agent> owner;
    const Status listening = attempt([&] { owner.emplace(placed); });
    if (!owner) GTEST_SKIP() << listening.message();
    EXPECT_THAT(owner->address(), ::testing::StartsWith(host));
    const Grant grant = owner->expose("w", shaped({kMiB}, 1));
    const TensorSet local = shaped({kMiB});
    Agent(options()).connect(owner->address()).read("w", local).wait();
    EXPECT_TRUE(holds(local, 1));
  }
}

TEST_P(Endurance, ManySmallTransfersTakeNoMoreSocketsOrThreads) {
  const int count = rounds(50'000);
  const Agent owner(options());
  const Grant grant = owner.expose("w", shaped({count, 16}, 1));
  const TensorSet local = shaped({count, 16});
  const Peer peer = Agent(options()).connect(owner.address());
  const auto read_row = [&](int64_t row) {
    return peer.read("w", local, {.remote_rows = Dims{row}, .local_rows = Dims{row}});
  };
  read_row(0).wait();
  // The workers that made the connection end after an idle second, so the count must settle first.
  uint64_t threads = 0;
  do {
    threads = process_status("Threads");
    std::this_thread::sleep_for(std::chrono::seconds(2));
  } while (process_status("Threads") != threads);
  const size_t descriptors = open_descriptors().size();
  std::vector<Transfer> reads;
  for (int row = 1; row < count; ++row) reads.push_back(read_row(row));
  EXPECT_LE(open_descriptors().size(), descriptors);
  EXPECT_EQ(process_status("Threads"), threads);
  for (const Transfer& read : reads) read.wait();
  EXPECT_TRUE(holds(local, 1));
}

TEST_P(Endurance, AnIdleAgentSleeps) {
  const Agent owner(options());
  const Grant grant = owner.expose("w", shaped({kMiB}, 1));
  const Peer peer = Agent(options()).connect(owner.address());
  peer.read("w", shaped({kMiB})).wait();
  const auto usage = [] {
    rusage used{};
    ::getrusage(RUSAGE_SELF, &used);
    return std::pair(std::clock(), used.ru_nvcsw);
  };
  std::this_thread::sleep_for(500ms);
  const auto [busy, wakeups] = usage();
  std::this_thread::sleep_for(1s);
  EXPECT_LT(usage().first - busy, CLOCKS_PER_SEC / 5) << "a thread spins";
  EXPECT_LT(usage().second - wakeups, 100) << "a thread polls";
}

// The next tests are about mismatched layouts and large offsets.

TEST_P(Endurance, AnotherPageSizeIsRefusedThoughTheBytesWouldFit) {
  const Agent owner(options());
  const Grant grant = owner.expose("kv", shaped({8, 16, 4}, 1));
  const Peer peer = Agent(options()).connect(owner.address());
  const TensorSet local = shaped({8, 32, 2});
  EXPECT_ERROR(peer.read("kv", local, {.remote_rows = Dims{1}, .local_rows = Dims{2}}).wait(),
               MismatchError, "its shape is [1, 16, 4]");
  EXPECT_TRUE(holds(local, 0));
}

TEST_P(Endurance, OffsetsPast32BitsLandExactly) {
  constexpr int64_t kRows = 4098;
  const std::array parts{shaped({kMiB}), shaped({kMiB}, 1), shaped({kMiB}), shaped({kMiB})};
  const Agent owner(options());
  const Grant grant = owner.expose("w", folded(kRows, parts[0], parts[1]), true);
  const Peer peer = Agent(options()).connect(owner.address());
  const TensorSet local = folded(kRows, parts[2], parts[3]);
  const TransferOptions last_row{.remote_rows = Dims{kRows - 1}, .local_rows = Dims{kRows - 1}};
  peer.read("w", local, last_row).wait();
  EXPECT_TRUE(holds(parts[3], 1));
  fill(parts[3], 2);
  peer.write("w", local, last_row).wait();
  EXPECT_TRUE(holds(parts[1], 2));
  EXPECT_TRUE(holds(parts[0], 0) && holds(parts[2], 0));
}

TEST_P(Endurance, SizesPast32BitsMoveWhole) {
  if (in_guest() || TOWLINE_SANITIZED || test_memory() == "simulated")
    GTEST_SKIP() << "4 GiB is too slow here";
  constexpr int64_t kRows = 4098;
  const std::array parts{shaped({kMiB}, 1), shaped({kMiB}, 2), shaped({kMiB}), shaped({kMiB})};
  const Agent owner(options());
  const Agent reader(options());
  const Grant grant = owner.expose("w", folded(kRows, parts[0], parts[1]));
  reader.connect(owner.address()).read("w", folded(kRows, parts[2], parts[3])).wait();
  EXPECT_TRUE(holds(parts[2], 1) && holds(parts[3], 2));
  EXPECT_EQ(reader.stats().bytes_read, kRows * kMiB);
}

ON_EVERY_BACKEND(Endurance);
ON_DEVICES(Endurance, "tcp_simulated");

}  // namespace
}  // namespace towline::test
