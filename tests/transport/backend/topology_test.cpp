#include <towline/transport/backend/topology.hpp>

#include "support/expect.hpp"
#include "support/patterns.hpp"

namespace towline::test {
namespace {

using enum Topology::Distance;
using Node = Topology::NumaNode;
using Pci = Topology::PciDevice;
using Places = std::vector<Topology::MemoryPlace>;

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
  const std::vector<std::string> nics{"eth0", "mlx5_0", "eth1"};
  EXPECT_EQ(machine.distance("mlx5_0", Pci{"0000:84:00.0"}), kPciSwitch);
  EXPECT_EQ(machine.nearest(nics, Places{Pci{"0000:84:00.0"}}), 0b010);
  EXPECT_EQ(machine.nearest(nics, Places{Pci{"0000:83:00.0"}}), 0b111);
  EXPECT_EQ(machine.nearest(nics, Places{Node{1}}), 0b111);
}

TEST(Topologies, MemoryOnSeveralNodesTakesTheNicsOfEach) {
  const Topology machine(TOWLINE_TOPOLOGIES "/ibm-x3950.xml");
  const std::vector<std::string> nics{"eth0", "eth1", "eth2", "eth4", "eth6"};
  EXPECT_EQ(machine.nearest(nics, Places{Node{0}}), 0b00011);
  EXPECT_EQ(machine.nearest(nics, Places{Node{1}, Node{3}}), 0b10100);
  EXPECT_EQ(machine.nearest(nics, {}), kAllRails);
}

TEST(Topologies, WhatCannotBeFoundIsFar) {
  const Topology machine(TOWLINE_TOPOLOGIES "/proliant-sl390s.xml");
  EXPECT_EQ(machine.distance("rxe0", Node{0}), kMachine);
  EXPECT_EQ(machine.distance("mlx4_0", Node{7}), kMachine);
  EXPECT_EQ(machine.distance("mlx4_0", Pci{"not an address"}), kMachine);
  EXPECT_EQ(machine.nearest(std::vector<std::string>{"rxe0", "rxe1"}, Places{Node{0}}), 0b11);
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
