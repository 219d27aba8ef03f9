// These tests cover ports that flap or change their address, and paths that stall.

#include <cmath>
#include <random>

#include "transport/backends/fabric/fabric_test.hpp"

namespace towline::test::fabric {
namespace {

constexpr int64_t kLong = 16 * kMiB;

uint64_t bytes_on_port(const Traffic& traffic, std::string_view port) {
  return traffic.bytes([&](const Flow& flow) { return flow.local.port == port; });
}

/// Returns true if the rail between the two ports of that name is up.
bool is_up(const Peer& peer, std::string_view port) {
  return std::ranges::any_of(peer.rails(), [&](const RailStatus& rail) {
    return rail.local_port.starts_with(port) && rail.remote_port.starts_with(port) &&
           rail.problem.empty();
  });
}

/// Starts a transfer, and returns once `fault` has struck in the middle of it.
Transfer start_and_strike(CheckedTensors& tensors, bool writes, std::function<void()> fault) {
  const Event struck;
  after_bytes(4 * kMiB, [struck, fault = std::move(fault)] {
    fault();
    struck.set({});
  });
  const Transfer transfer = tensors.start(writes);
  struck.wait();
  return transfer;
}

/// The parameter is true if the fault is at the owner. The initiator then learns of it only when
/// its rail times out. At the initiator the timeouts are longer than a test may take, so only the
/// port's event can explain a recovery.
class PortEvents : public FabricTest, public ::testing::WithParamInterface<bool> {
 protected:
  static PortName faulty(const HostPair& hosts) {
    return (GetParam() ? hosts.owner : hosts.initiator).port("mlx5_0");
  }

  static AgentOptions options() {
    AgentOptions changed = patient_options();
    changed.peer_timeout = 1000s;
    changed.rail_timeout = GetParam() ? 1s : 1000s;
    return changed;
  }
};

INSTANTIATE_TEST_SUITE_P(, PortEvents, ::testing::Bool(), [](const auto& instance) {
  return instance.param ? "owner" : "initiator";
});

TEST_P(PortEvents, AFlappingPortRejoinsUnderItsNewGidIndex) {
  const HostPair hosts(first_rails("roce_routed", 2), options());
  CheckedTensors tensors(hosts, {0}, {0}, kLong);
  tensors.finish(start_and_strike(tensors, true, [&] { set_port_up(faulty(hosts), false); }));
  move_gid(faulty(hosts));
  set_port_up(faulty(hosts), true);
  ASSERT_TRUE(eventually([&] { return hosts.initiator.agent.stats().rails_rejoined > 0; }));
  Traffic traffic;
  ASSERT_TRUE(eventually([&] {
    return port_pairs(traffic = tensors.run()) == std::set<std::string>{"mlx5_0>mlx5_0"};
  })) << traffic;
  for (const Flow& flow : traffic.flows) {
    EXPECT_EQ((GetParam() ? flow.remote : flow.local).gid_index, 5);
  }
}

TEST_P(PortEvents, TheOnlyRailFollowsItsGidInMidTransfer) {
  const HostPair hosts(first_rails("roce_routed", 1), options());
  CheckedTensors tensors(hosts, {kHostMemory}, {kHostMemory}, kLong);
  const Traffic traffic =
      tensors.finish(start_and_strike(tensors, false, [&] { move_gid(faulty(hosts)); }));
  EXPECT_GT(traffic.bytes([](const Flow& flow) {
    return (GetParam() ? flow.remote : flow.local).gid_index == 5;
  }),
            0);
}

TEST_P(PortEvents, TheOnlyRailFollowsItsLidInMidTransfer) {
  const HostPair hosts(first_rails("dgx", 1), options());
  CheckedTensors tensors(hosts, {kHostMemory}, {kHostMemory}, kLong);
  tensors.finish(start_and_strike(tensors, true, [&] { change_lid(faulty(hosts)); }));
  EXPECT_EQ(hosts.initiator.agent.stats().rails_rejoined, 1);
}

TEST_P(PortEvents, APortThatComesUpLateJoinsAndServesEarlierGrants) {
  const HostTable whole = first_rails("dgx", 2);
  const HostTable lame = with_port_down(whole, "mlx5_0");
  const HostPair hosts(GetParam() ? whole : lame, GetParam() ? lame : whole);
  CheckedTensors tensors(hosts, {0}, {0}, 8 * kMiB);
  tensors.run();
  set_port_up(faulty(hosts), true);
  EXPECT_TRUE(eventually([&] { return is_up(hosts.peer, "mlx5_0"); })) << hosts.peer.route();
  EXPECT_THAT(port_pairs(tensors.run()), ElementsAre("mlx5_0>mlx5_0"));
  // The port told no rate while it was down, and now needs as many queue pairs as the others.
  set_moves_bytes(false);
  EXPECT_GE(hosts.transfer({0}, {0}, kMeasured).rate(), kLeastShare * 50e9);
}

using Stalls = FabricTest;

struct Echo final : Service {
  std::string answer(std::string_view request) override { return std::string(request); }
};

TEST_F(Stalls, RailsThatBlockAtTheOwnerHoldUpNeitherServicesNorGrants) {
  // The owner's move to RTR blocks on seven of each peer's eight rails, until the test ends.
  const HostTable table = first_rails("roce_routed", 8);
  const HostPair hosts(table);
  ASSERT_TRUE(eventually([&] { return rails_up(hosts.peer) == 8; }));
  hosts.owner.agent.serve("echo", [] { return std::make_unique<Echo>(); });
  set_resolution_timeout(1h);
  std::vector<Peer> peers;
  for (int count = 0; count < 4; ++count) {
    const ModelledHost cut_off(table);
    for (const PortTable& port : table.ports) {
      if (port.rail > 0) set_path(cut_off.port(port.name), PathState::kNoAnswer);
    }
    peers.push_back(cut_off.agent.connect(hosts.owner.agent.address()));
  }
  EXPECT_TRUE(eventually([] { return blocked_resolutions() > 0; }));
  EXPECT_EQ(hosts.peer.call("echo", "alive"), "alive");
  CheckedTensors(hosts, {3}, {3}, 8 * kMiB).run();
  for (const Peer& peer : peers) EXPECT_EQ(peer.call("echo", "alive"), "alive");
  EXPECT_GT(blocked_resolutions(), 0);
  set_resolution_timeout(0s);
}

TEST_F(Stalls, ARailsTimeoutHasNoCap) {
  for (const Duration timeout : {2s, 30s, 600s}) {
    AgentOptions options{.backend = "verbs", .token = "test", .rail_timeout = timeout};
    const HostPair hosts(first_rails("dgx", 1), options);
    const Traffic traffic = hosts.transfer({0}, {0}, 8 * kMiB);
    ASSERT_THAT(traffic.flows, ::testing::Not(IsEmpty()));
    // A NIC's timeout is a power of two, so it can be off by the square root of two.
    for (const Flow& flow : traffic.flows) {
      EXPECT_NEAR(std::log2(to_seconds(flow.patience) / to_seconds(timeout)), 0, 0.5);
    }
  }
}

TEST_F(Stalls, APausedRailShedsItsLoadWithoutBeingGivenUp) {
  AgentOptions options = patient_options();
  options.rail_timeout = 2s;
  const HostPair hosts(first_rails("dgx", 2), options);
  ASSERT_TRUE(eventually([&] { return rails_up(hosts.peer) == 2; }));
  // The paused rail keeps up to 16 MiB in flight.
  CheckedTensors tensors(hosts, {0}, {0}, 3 * kLong);
  const PortName paused = hosts.initiator.port("mlx5_0");
  const Event shed;
  const Transfer transfer = start_and_strike(tensors, false, [&] {
    set_path(paused, PathState::kPaused);
    // Only the GPU's other NIC can carry these bytes.
    after_bytes(16 * kMiB, [shed] { shed.set({}); });
  });
  shed.wait();
  EXPECT_FALSE(transfer.done());
  set_path(paused, PathState::kOpen);
  const Traffic traffic = tensors.finish(transfer);
  EXPECT_GE(bytes_on_port(traffic, "mlx5_3"), 16 * kMiB);
  EXPECT_EQ(traffic.bytes(), 3 * kLong);
  EXPECT_EQ(hosts.initiator.agent.stats().rails_lost, 0);
  EXPECT_TRUE(eventually(
      [&] { return port_pairs(tensors.run()) == std::set<std::string>{"mlx5_0>mlx5_0"}; }));
}

TEST_F(Stalls, ARailThatLosesItsPacketsIsFencedAndItsSlicesMove) {
  AgentOptions options = patient_options();
  options.rail_timeout = 1s;
  const HostPair hosts(first_rails("dgx", 2), options);
  CheckedTensors tensors(hosts, {0}, {0}, kLong);
  const PortName lossy = hosts.owner.port("mlx5_0");
  tensors.finish(start_and_strike(tensors, true, [&] { set_path(lossy, PathState::kBlackHole); }));
  EXPECT_GE(hosts.initiator.agent.stats().rails_lost, 1);
  set_path(lossy, PathState::kOpen);
  EXPECT_TRUE(eventually(
      [&] { return port_pairs(tensors.run()) == std::set<std::string>{"mlx5_0>mlx5_0"}; }));
}

TEST_F(Stalls, TheLastRailIsWaitedForBeyondThePeersTimeout) {
  AgentOptions options = patient_options();
  options.rail_timeout = 500ms;
  options.peer_timeout = 3s;
  const HostPair hosts(first_rails("dgx", 1), options);
  CheckedTensors tensors(hosts, {kHostMemory}, {kHostMemory}, kLong);
  const PortName only = hosts.owner.port("mlx5_0");
  const Transfer transfer =
      start_and_strike(tensors, false, [&] { set_path(only, PathState::kBlackHole); });
  EXPECT_THROW(transfer.wait(options.rail_timeout + options.peer_timeout + 500ms), TimeoutError);
  set_path(only, PathState::kOpen);
  tensors.finish(transfer);
}

TEST_F(Stalls, ALastRailThatNeverReturnsEndsTheTransfer) {
  AgentOptions options = patient_options();
  options.rail_timeout = 200ms;
  options.peer_timeout = 1s;
  const HostPair hosts(first_rails("dgx", 1), options);
  CheckedTensors tensors(hosts, {kHostMemory}, {kHostMemory}, kLong);
  const auto pause = [&] { set_path(hosts.owner.port("mlx5_0"), PathState::kPaused); };
  EXPECT_THROW(start_and_strike(tensors, false, pause).wait(), ConnectionError);
}

TEST_F(Stalls, SmallTransfersOverSeveralGpusNeedNoOtherWorkToWakeTheirRails) {
  const HostPair hosts(first_rails("dgx", 4), patient_options());
  CheckedTensors tensors(hosts, {0, 1, 2, 3}, {0, 1, 2, 3}, 100 * kKiB);
  for (int repeat = 0; repeat < 8; ++repeat) tensors.run(repeat % 2 == 0);
}

TEST_F(Stalls, AnIdleConnectionOutlastsAnyOutageOfItsPorts) {
  AgentOptions options = patient_options();
  options.peer_timeout = 1s;
  const HostPair hosts(first_rails("dgx", 1), options);
  CheckedTensors tensors(hosts, {kHostMemory}, {kHostMemory}, kMiB);
  const PortName only = hosts.initiator.port("mlx5_0");
  set_port_up(only, false);
  EXPECT_TRUE(eventually([&] { return hosts.initiator.agent.stats().rails_lost == 1; }));
  std::this_thread::sleep_for(4 * options.peer_timeout);
  set_port_up(only, true);
  tensors.run();
}

TEST_F(Stalls, EveryByteArrivesWhilePortsComeAndGoAtRandom) {
  AgentOptions options = patient_options();
  options.rail_timeout = 50ms;
  const HostPair hosts(first_rails("roce_routed", 4), options);
  CheckedTensors tensors(hosts, {0, 1, 2, 3}, {1, 0, 2, 3}, 2 * kMiB + 5);
  std::mt19937 random(1);
  for (int round = 0; round < 12; ++round) {
    const ModelledHost& host = random() % 2 == 0 ? hosts.initiator : hosts.owner;
    const PortName port = host.port(host.table.ports[random() % 4].name);
    const auto fault = [&port, kind = random() % 3] {
      if (kind == 0) set_port_up(port, false);
      if (kind == 1) set_path(port, PathState::kBlackHole);
      if (kind == 2) move_gid(port);
    };
    tensors.finish(start_and_strike(tensors, round % 2 == 0, fault));
    set_path(port, PathState::kOpen);
    set_port_up(port, true);
  }
  EXPECT_GT(hosts.initiator.agent.stats().rails_rejoined, 0);
}

}  // namespace
}  // namespace towline::test::fabric
