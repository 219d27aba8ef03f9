// These tests cover which port talks to which, and the rate that follows from that.

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "transport/backends/fabric/fabric_test.hpp"

namespace towline::test::fabric {
namespace {

void expect_own_nics(const Traffic& traffic) {
  EXPECT_GT(traffic.bytes(), 0);
  EXPECT_EQ(traffic.bytes(&Flow::crosses_switch), 0) << traffic;
  EXPECT_EQ(traffic.bytes(&Flow::crosses_socket), 0) << traffic;
}

void expect_no_crossing(const Traffic& traffic) {
  expect_own_nics(traffic);
  EXPECT_EQ(traffic.bytes(&Flow::crosses_rail), 0) << traffic;
}

void expect_rate(const Traffic& traffic, double modelled) {
  EXPECT_GE(traffic.rate() / modelled, kLeastShare) << traffic;
}

/// The model takes all host memory to be on node 0. Returns false if that cannot be arranged, or if
/// a container's policy hides where pages are.
bool keep_pages_on_node_zero() {
  const unsigned long nodes = 1;
  return ::syscall(SYS_set_mempolicy, MPOL_BIND, &nodes, 2) == 0 &&
         ::syscall(SYS_move_pages, 0, 0, nullptr, nullptr, nullptr, 0) == 0;
}

HostTable with_memory_on(int socket, HostTable table) {
  table.memory_socket = socket;
  return table;
}

Traffic transfer_host_memory(const HostPair& hosts, bool writes = false) {
  return hosts.transfer({kHostMemory}, {kHostMemory}, 64 * kMiB, writes, 24);
}

class Pairing : public FabricTest {
 protected:
  void SetUp() override { set_moves_bytes(false); }
};

class EveryHost : public Pairing, public ::testing::WithParamInterface<const char*> {
 protected:
  const HostTable table_ = host_table(GetParam());
};

INSTANTIATE_TEST_SUITE_P(, EveryHost, ::testing::ValuesIn(kEightGpuHosts),
                         [](const auto& instance) { return instance.param; });

TEST_P(EveryHost, EachGpuTakesItsOwnNicAtTheModelledRate) {
  const HostPair hosts(table_);
  const Places gpus = hosts.owner.all_gpus();
  for (const bool writes : {false, true}) {
    const Traffic traffic = hosts.transfer(gpus, gpus, kMeasured, writes);
    EXPECT_EQ(traffic.bytes(), gpus.size() * kMeasured);
    expect_no_crossing(traffic);
    expect_rate(traffic, hosts.owner.gpu_rate());
  }
}

TEST_P(EveryHost, HostMemoryTakesAllNearPortsAtTheModelledRate) {
  if (!keep_pages_on_node_zero()) GTEST_SKIP() << "pages cannot be placed here";
  for (const int socket : {0, 1}) {
    const HostPair hosts(with_memory_on(socket, table_));
    const Traffic traffic = transfer_host_memory(hosts, socket == 1);
    expect_no_crossing(traffic);
    expect_rate(traffic, hosts.owner.host_memory_rate());
  }
}

TEST_P(EveryHost, EveryByteArrives) {
  set_moves_bytes(true);
  const HostPair hosts(table_);
  CheckedTensors tensors(hosts, {0, 1, 7, 4}, {0, 6, 2, 4}, 3 * kMiB + 13);
  for (const bool writes : {false, true}) tensors.run(writes);
  EXPECT_EQ(hosts.initiator.agent.stats().bytes_staged, 0);
}

TEST_P(EveryHost, APortThatIsDownShiftsNoOther) {
  const HostTable lame = with_port_down(table_, table_.ports[0].name);
  Places rest;
  for (int gpu = 0; gpu < 8; ++gpu) {
    if (table_.gpus[gpu].pci_switch != 0) rest.push_back(gpu);
  }
  for (const bool at_owner : {false, true}) {
    const HostPair hosts(at_owner ? table_ : lame, at_owner ? lame : table_);
    const Traffic traffic = hosts.transfer(rest, rest, kMeasured);
    expect_no_crossing(traffic);
    expect_rate(traffic, std::min(hosts.initiator.gpu_rate(), hosts.owner.gpu_rate()));
    const Traffic orphan = hosts.transfer({0}, {0}, 32 * kMiB);
    EXPECT_EQ(orphan.bytes([](const Flow& flow) { return flow.local.gpu == 0; }), 32 * kMiB);
    EXPECT_EQ(orphan.bytes(&Flow::crosses_socket), 0) << orphan;
  }
}

TEST_F(Pairing, HostsWithOtherBusesAndNamesPairRailWithRail) {
  HostTable plain = first_rails("hgx", 8);
  for (PortTable& port : plain.ports) port.name = text("mlx5_", 7 - port.rail);
  for (const bool at_owner : {false, true}) {
    const HostPair hosts(at_owner ? host_table("dgx") : plain,
                         at_owner ? plain : host_table("dgx"));
    const Traffic traffic =
        hosts.transfer(hosts.owner.all_gpus(), hosts.owner.all_gpus(), kMeasured);
    expect_no_crossing(traffic);
    expect_rate(traffic, hosts.owner.gpu_rate());
  }
}

TEST_F(Pairing, ASmallerHostGetsTheRateOfItsOwnPorts) {
  const Places large{0, 3, 5, 6};
  const Places small{0, 1, 2, 3};
  for (const bool at_owner : {false, true}) {
    const HostPair hosts(host_table(at_owner ? "dgx" : "small"),
                         host_table(at_owner ? "small" : "dgx"));
    const Traffic traffic =
        hosts.transfer(at_owner ? large : small, at_owner ? small : large, 64 * kMiB);
    expect_own_nics(traffic);
    expect_rate(traffic, (at_owner ? hosts.owner : hosts.initiator).gpu_rate());
  }
}

TEST_F(Pairing, TheInterfacesMaskFindsTheRailOfACrossedCable) {
  // Neither size of subnet is a /24: several rails share one, or two hosts of a rail do not.
  for (const int prefix_length : {27, 20}) {
    const auto cabled = [&](int shift) {
      return with_ports(first_rails("roce_isolated", 4), [&](PortTable& port) {
        port.base_address -= port.rail << 8;
        port.rail = (port.rail + shift) % 4;
        port.prefix_length = prefix_length;
        port.base_address += port.rail << (32 - prefix_length);
      });
    };
    const HostPair hosts(cabled(0), cabled(1));
    EXPECT_THAT(port_pairs(transfer_host_memory(hosts)),
                ElementsAre("mlx5_0>mlx5_5", "mlx5_3>mlx5_0", "mlx5_4>mlx5_3", "mlx5_5>mlx5_4"));
  }
}

TEST_F(Pairing, TheOwnersGpuChoosesTheOwnersPort) {
  const HostPair hosts(host_table("dgx"));
  const Traffic traffic = hosts.transfer({1}, {6}, kMeasured);
  EXPECT_THAT(port_pairs(traffic), ElementsAre("mlx5_3>mlx5_10"));
  expect_rate(traffic, 50e9);
}

TEST_F(Pairing, OneTransferTakesEachGpusPortsWhenTheGpusAreShuffled) {
  for (const char* name : {"dgx", "roce_routed", "roce_flat"}) {
    const HostPair hosts(host_table(name));
    const Traffic traffic =
        hosts.transfer(hosts.initiator.all_gpus(), {3, 0, 7, 6, 1, 2, 5, 4}, kMeasured);
    expect_own_nics(traffic);
    expect_rate(traffic, hosts.owner.gpu_rate());
  }
}

TEST_F(Pairing, WhereRailsCannotCrossGpusShareOne) {
  const HostPair hosts(host_table("roce_isolated"));
  const Traffic traffic = hosts.transfer({1}, {2}, 32 * kMiB);
  EXPECT_EQ(traffic.bytes(), 32 * kMiB);
  EXPECT_EQ(traffic.bytes(&Flow::crosses_socket), 0) << traffic;
  EXPECT_THAT(port_pairs(traffic), ::testing::IsSubsetOf({"mlx5_3>mlx5_3", "mlx5_4>mlx5_4"}));
}

TEST_F(Pairing, HostMemoryOnOppositeSocketsCrossesNeither) {
  if (!keep_pages_on_node_zero()) GTEST_SKIP() << "pages cannot be placed here";
  const HostTable table = first_rails("dgx", 8);
  const HostPair hosts(table, with_memory_on(1, table));
  const Traffic traffic = transfer_host_memory(hosts);
  expect_own_nics(traffic);
  expect_rate(traffic, hosts.owner.host_memory_rate());
}

TEST_F(Pairing, HostMemoryFeedsEveryGpuFromItsOwnSocket) {
  if (!keep_pages_on_node_zero()) GTEST_SKIP() << "pages cannot be placed here";
  const HostPair hosts(host_table("dgx"));
  const Traffic traffic =
      hosts.transfer(hosts.initiator.all_gpus(), Places(8, kHostMemory), 16 * kMiB, false, 12);
  expect_own_nics(traffic);
  expect_rate(traffic, 4 * 50e9);
}

TEST_F(Pairing, AFastPortHasEnoughQueuePairsToFillIt) {
  const HostPair hosts(first_rails("dgx", 1));
  static_assert(kQueuePairReadRate < kLeastShare * 50e9);
  expect_rate(hosts.transfer({0}, {0}, kMeasured), 50e9);
}

TEST_F(Pairing, NearlyEveryConnectionFillsBothMembersOfABond) {
  // Each end hashes a queue pair to a member by itself, so any one connection can be unlucky.
  constexpr int kConnections = 12;
  HostPair hosts(first_rails("bonded", 1));
  double sum = 0;
  for (int count = 0; count < kConnections; ++count) {
    hosts.peer = hosts.initiator.agent.connect(hosts.owner.agent.address());
    sum += hosts.transfer({0}, {0}, 2 * kMeasured, count % 2 == 0).rate();
  }
  EXPECT_GE(sum / kConnections / (2 * 25e9), kLeastShare);
}

}  // namespace
}  // namespace towline::test::fabric
