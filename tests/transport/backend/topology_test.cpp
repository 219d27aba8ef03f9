#include <towline/transport/backend/topology.hpp>

#include "support/expect.hpp"
#include "support/patterns.hpp"

namespace towline::test {
namespace {

using enum Topology::Distance;
using Node = Topology::NumaNode;
using Pci = Topology::PciDevice;

TEST(Topologies, ANicIsNearTheNodeAndTheGpuOfItsOwnSocket) {
  const Topology machine(TOWLINE_TOPOLOGIES "/proliant-sl390s.xml");
  EXPECT_EQ(machine.node_count(), 2);
  EXPECT_EQ(machine.distance("mlx4_0", Node{0}), kNumaNode);
  EXPECT_EQ(machine.distance("mlx4_0", Node{1}), kMachine);
  EXPECT_EQ(machine.distance("mlx4_0", Pci{"0000:06:00.0"}), kHostBridge);
  EXPECT_EQ(machine.distance("mlx4_0", Pci{"0000:14:00.0"}), kMachine);
}

TEST(Topologies, ANicBehindTheSameBridgeAsAGpuIsNearest) {
  const Topology machine(TOWLINE_TOPOLOGIES "/supermicro-x9drg.xml");
  EXPECT_EQ(machine.distance("mlx5_0", Pci{"0000:84:00.0"}), kPciSwitch);
  EXPECT_GT(machine.distance("eth0", Pci{"0000:84:00.0"}), kPciSwitch);
  for (const char* nic : {"eth0", "eth1"}) {
    EXPECT_EQ(machine.distance(nic, Pci{"0000:83:00.0"}),
              machine.distance("mlx5_0", Pci{"0000:83:00.0"}));
    EXPECT_EQ(machine.distance(nic, Node{1}), kNumaNode);
  }
}

TEST(Topologies, EachOfManyNodesHasItsOwnNics) {
  const Topology machine(TOWLINE_TOPOLOGIES "/ibm-x3950.xml");
  const std::map<std::string, unsigned> homes{{"eth0", 0}, {"eth1", 0}, {"eth2", 1}, {"eth6", 3}};
  for (const auto& [nic, home] : homes) {
    for (const unsigned node : {0, 1, 2, 3}) {
      EXPECT_EQ(machine.distance(nic, Node{node}) == kNumaNode, node == home) << nic << node;
    }
  }
}

TEST(Topologies, WhatCannotBeFoundIsFar) {
  const Topology machine(TOWLINE_TOPOLOGIES "/proliant-sl390s.xml");
  EXPECT_EQ(machine.distance("rxe0", Node{0}), kMachine);
  EXPECT_EQ(machine.distance("mlx4_0", Node{7}), kMachine);
  EXPECT_EQ(machine.distance("mlx4_0", Pci{"not an address"}), kMachine);
  EXPECT_ERROR(Topology("/no/such.xml"), ResourceError, "'/no/such.xml'");
}

TEST(Topologies, OnlyTouchedPagesAreOnANode) {
  const Topology machine;
  const TensorSet touched = shaped({kMiB}, 1);
  if (machine.locate(touched.memory()).empty()) GTEST_SKIP() << "the system does not tell";
  EXPECT_EQ(machine.locate(touched.memory()).size(), 4);
  EXPECT_EQ(machine.locate(Memory(Allocation::create(kMiB))).size(), 0);
}

}  // namespace
}  // namespace towline::test
