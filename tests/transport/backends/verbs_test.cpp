// These tests cover what the verbs backend adds: GIDs, registrations, device limits and counts.

#include <arpa/inet.h>

#include <filesystem>

#include <towline/transport/backend/remote_keys.hpp>
#include <towline/transport/backends/verbs/backoff.hpp>
#include <towline/transport/backends/verbs/gid.hpp>
#include <towline/transport/backends/verbs/keys.hpp>
#include <towline/transport/initiator/connection.hpp>

#include "support/backend_test.hpp"
#include "support/data_hold.hpp"

namespace towline::test {
namespace {

using verbs::Gid;
using verbs::GrantKeys;

Gid gid(int index, Gid::Type type, const char* address) {
  Gid made{index, type};
  ::inet_pton(AF_INET6, address, made.address.data());
  return made;
}

TEST(GidChoice, PrefersWhatARouterCanCarry) {
  using enum Gid::Type;
  std::vector table{gid(0, kRoceV1, "fe80::1"),
                    gid(1, kRoceV2, "fe80::1"),
                    gid(2, kRoceV2, "::ffff:169.254.0.9"),
                    gid(4, kRoceV1, "::ffff:10.0.0.1"),
                    gid(5, kRoceV2, "fd00::1"),
                    gid(9, kRoceV2, "::ffff:10.0.0.1")};
  EXPECT_EQ(choose_gid(table, -1).describe(), "GID 9 (RoCE v2, 10.0.0.1)");
  EXPECT_EQ(choose_gid(table, 4).index, 4);
  EXPECT_ERROR(choose_gid(table, 3), ResourceError, "no GID 3; it has GID 0 (RoCE v1, fe80::1)");
  table.pop_back();
  EXPECT_EQ(choose_gid(table, -1).describe(), "GID 5 (RoCE v2, fd00::1)");
  EXPECT_EQ(choose_gid(std::vector{gid(0, kInfiniBand, "fe80::1")}, -1).index, 0);
  EXPECT_ERROR(verbs::choose_gid({}, -1), ResourceError, "no GID");
}

TEST(RailBackoff, OnlyARailThatKeepsDyingYoungIsKeptOut) {
  verbs::Backoff backoff(4s);
  const auto pause_after = [&](Duration life, bool carried) {
    backoff.came_up({});
    backoff.died(Clock::time_point{} + life, carried);
    return backoff.next();
  };
  for (const Duration expected : {250ms, 1250ms, 5250ms, 21'250ms, 60'000ms}) {
    EXPECT_EQ(pause_after(1s, false), expected);
  }
  for (int outage = 0; outage < 5; ++outage) EXPECT_EQ(pause_after(5s, false), 250ms);
  for (int outage = 0; outage < 5; ++outage) EXPECT_EQ(pause_after(1s, true), 250ms);
  for (const Duration expected : {500ms, 1000ms, 2000ms, 4000ms, 4000ms}) {
    EXPECT_EQ(backoff.next(), expected);
  }
}

TEST(VerbsMissing, AskingForItIsAnErrorWithTheReason) {
  if (std::filesystem::exists("/dev/infiniband")) GTEST_SKIP() << "this machine has RDMA";
  EXPECT_ERROR(Agent(options_for("verbs")), ResourceError, "the backend verbs cannot work: ");
}

class VerbsOnly : public ::testing::Test {
 protected:
  void SetUp() override {
    REQUIRE_BACKEND("verbs");
    options_.nic = "rxe0";
  }

  AgentOptions options_ = options_for("verbs");
};

TEST_F(VerbsOnly, AnArenaIsRegisteredOnceOnEachSide) {
  const std::vector<int64_t> sizes(148, 10'000);
  const Agent owner(options_);
  const Agent reader(options_);
  const Grant grant = owner.expose("w", packed(sizes, 1));
  const TensorSet local = packed(sizes);
  for (int repeat = 0; repeat < 3; ++repeat)
    reader.connect(owner.address()).read("w", local).wait();
  EXPECT_TRUE(holds(local, 1));
  EXPECT_EQ(owner.stats().registrations, 1);
  EXPECT_EQ(reader.stats().registrations, 1);
  EXPECT_EQ(reader.stats().work_requests, 3 * 2) << "1.4 MiB, in requests of 1 MiB";
}

TEST_F(VerbsOnly, SmallTensorsShareAFewRegistrations) {
  const std::vector<int64_t> sizes(2000, 2000);
  const Agent owner(options_);
  const Agent reader(options_);
  const Grant grant = owner.expose("w", packed(sizes, 1));
  const TensorSet local = scattered(sizes);
  reader.connect(owner.address()).read("w", local).wait();
  EXPECT_TRUE(holds(local, 1));
  EXPECT_EQ(reader.stats().registrations, 1) << "the bounce ring";
}

TEST_F(VerbsOnly, TensorsWithOtherDataBetweenThemHaveKeysOfTheirOwn) {
  const std::vector<int64_t> sizes(20, 1000);
  const TensorSet apart = scattered(sizes);
  const auto heap = Allocation::create(sizes.size() * 2048);
  std::vector<Span> spans;
  for (const Span& span : apart.memory().spans()) {
    spans.push_back({heap->data() + spans.size() * 2048, span.size, heap});
  }
  const TensorSet remote(apart.shared_layout(), Memory(std::move(spans)));
  fill(remote, 1);
  const Agent owner(options_);
  const Grant grant = owner.expose("w", remote, true);
  const Peer peer = Agent(options_).connect(owner.address());
  peer.read("w", apart).wait();
  EXPECT_TRUE(holds(apart, 1));
  peer.write("w", packed(sizes, 2)).wait();
  EXPECT_TRUE(holds(remote, 2));
  EXPECT_EQ(owner.stats().registrations, sizes.size());
}

/// A peer that keeps the keys of a grant, and writes with them as it likes.
class KeyKeeper {
 public:
  KeyKeeper(const AgentOptions& options, const Agent& owner, const std::string& name)
      : runtime_(std::make_shared<Runtime>(options)),
        connection_(Connection::dial(runtime_, Address::parse(owner.address()))) {
    connection_->route().establish();
    const auto copy = [this](const Lease& lease) {
      lease_->keys = lease.keys;
      return Plan();
    };
    connection_
        ->start(std::make_shared<TransferSpec>(Direction::kRead, name, Memory(), copy, false), {},
                {})
        .wait();
  }
  KeyKeeper(const KeyKeeper&) = delete;
  KeyKeeper& operator=(const KeyKeeper&) = delete;
  ~KeyKeeper() {
    connection_->close({Code::kCancelled, "the test has ended"});
    runtime_->stop();
  }

  /// Writes zeros from the grant's start, all under the first key.
  Status write(uint64_t size) {
    const std::optional<RemoteKeys>& keys = std::any_cast<const GrantKeys&>(lease_->keys).ports[0];
    if (!keys) throw NotFoundError("the lease has no keys for the first port");
    KeyWindow window = keys->windows()[0];
    window.size = size;
    const auto forged = std::make_shared<Lease>();
    forged->keys = GrantKeys{{}, {RemoteKeys({window}, size)}};
    const auto batch = std::make_shared<Batch>(Direction::kWrite, GrantId{},
                                               Memory(Allocation::create(size)), Plan());
    batch->plan.add({0, 0, size});
    connection_->route().link().prepare(*batch);
    const auto job = std::make_shared<Write>(batch, forged);
    connection_->route().submit(job, false);
    return job->ended.outcome();
  }

 private:
  struct Write final : Job {
    Write(std::shared_ptr<const Batch> batch, std::shared_ptr<const Lease> lease) {
      batch_ = std::move(batch);
      lease_ = std::move(lease);
    }
    void moved(const Status& status) override { ended.set(status); }

    Event ended;
  };

  std::shared_ptr<Runtime> runtime_;
  std::shared_ptr<Connection> connection_;
  std::shared_ptr<Lease> lease_ = std::make_shared<Lease>();
};

TEST_F(VerbsOnly, AKeyDiesWithItsGrant) {
  const Agent owner(options_);
  const TensorSet memory = shaped({1000}, 1);
  const Grant grant = owner.expose("w", memory, true);
  const Grant twin = owner.expose("twin", memory, true);
  KeyKeeper keeper(options_, owner, "w");
  const Peer honest = Agent(options_).connect(owner.address());
  honest.write("twin", shaped({1000}, 2)).wait();
  EXPECT_TRUE(keeper.write(1000).ok());
  EXPECT_TRUE(holds(memory, 0));

  grant.revoke();
  honest.write("twin", shaped({1000}, 3)).wait();
  twin.revoke();
  EXPECT_THAT(keeper.write(1000).message(), ::testing::HasSubstr("remote access error"));
  EXPECT_TRUE(holds(memory, 3));
}

TEST_F(VerbsOnly, AKeyStopsAtAGapAndManyGapsHaveNoKeys) {
  const Agent owner(options_);
  const TensorSet memory = shaped({100'000}, 1);
  const auto rows = [&](int64_t count) {
    const View view{{}, {count, 20}, {50, 1}};
    return TensorSet(std::make_shared<const Layout>(std::vector<Layout::Entry>{{"t0", view}}),
                     memory.memory());
  };
  const Grant few = owner.expose("few", rows(5), true);
  EXPECT_THAT(KeyKeeper(options_, owner, "few").write(21).message(),
              ::testing::HasSubstr("remote access error"));
  EXPECT_TRUE(holds(memory, 1));
  EXPECT_EQ(owner.stats().registrations, 5);

  const Grant many = owner.expose("many", rows(2000));
  const Peer peer = Agent(options_).connect(owner.address());
  peer.read("many", shaped({2000, 20})).wait();
  EXPECT_THAT(
      peer.route(),
      ::testing::HasSubstr("staged transfers take host memory here, a pinned ring (its strides"));
  EXPECT_EQ(owner.stats().registrations, 5 + 1) << "the ring";
}

TEST_F(VerbsOnly, InsistingOnADirectGpuPathLeavesHostTransfersAlone) {
  const Agent owner(options_);
  const View view{{}, {2000, 20}, {50, 1}};
  const TensorSet rows(std::make_shared<const Layout>(std::vector<Layout::Entry>{{"t0", view}}),
                       shaped({100'000}).memory());
  shaped({2000, 20}, 1).copy_to(rows);
  const Grant grant = owner.expose("w", rows);
  options_.gpu_path = "direct";
  const Agent reader(options_);
  const TensorSet local = shaped({2000, 20});
  reader.connect(owner.address()).read("w", local).wait();
  EXPECT_TRUE(holds(local, 1));
  EXPECT_EQ(reader.stats().bytes_staged, 2000 * 20);
}

TEST_F(VerbsOnly, PagesGoOutInChains) {
  const Agent owner(options_);
  const Agent reader(options_);
  const Grant grant = owner.expose("kv", shaped({2048, 1024}, 1));
  Dims rows;
  for (int64_t row = 0; row < 2048; row += 2) rows.push_back(row);
  reader.connect(owner.address()).read("kv", shaped({1024, 1024}), {.remote_rows = rows}).wait();
  const AgentStats stats = reader.stats();
  EXPECT_EQ(stats.work_requests, 1024);
  EXPECT_EQ(stats.doorbells, 1024 / 64);
  EXPECT_EQ(stats.completions, 1024 / 64);
}

TEST_F(VerbsOnly, TheDeviceAndGidAreShownAndCanBeChosen) {
  const Agent owner(options_);
  EXPECT_EQ(Agent(options_).connect(owner.address()).route(),
            "verbs, rxe0 port 1, GID 1 (RoCE v2, 10.0.0.1)");
  options_.nic = " rxe1, rxe0:1";
  const Peer both = Agent(options_).connect(owner.address());
  EXPECT_TRUE(eventually([&] {
    return both.route() ==
           "verbs, rxe1 port 1, GID 1 (RoCE v2, 10.0.1.1) + rxe0 port 1, GID 1 (RoCE v2, 10.0.0.1)";
  }));
  options_.nic = "rxe1:1";
  const Grant grant = owner.expose("w", shaped({1000}, 1));
  const Peer peer = Agent(options_).connect(owner.address());
  EXPECT_THAT(peer.route(), ::testing::HasSubstr("rxe1 port 1, GID 1 (RoCE v2, 10.0.1.1)"));
  const TensorSet local = shaped({1000});
  peer.read("w", local).wait();
  EXPECT_TRUE(holds(local, 1));
  options_.gid_index = 7;
  EXPECT_ERROR(Agent{options_}, ResourceError, "rxe1: the port has no GID 7");
  options_.nic = "mlx5_9";
  EXPECT_ERROR(Agent{options_}, ResourceError, "(the devices are rxe0, rxe1)");
}

TEST_F(VerbsOnly, AutoGoesOnOverTcpWhenTheFabricDoesNotCarryRdma) {
  AgentOptions options = options_for("auto");
  options.connect_timeout = 3s;
  const Agent owner = without_shm([&] { return Agent(options); });
  DataHold fabric("verbs", owner.address());
  fabric.hold();
  const Peer peer = Agent(options).connect(owner.address());
  EXPECT_EQ(peer.backend(), "tcp");
  EXPECT_THAT(peer.route(), ::testing::HasSubstr("no verbs: no RDMA answer within 3 s"));
}

}  // namespace
}  // namespace towline::test
