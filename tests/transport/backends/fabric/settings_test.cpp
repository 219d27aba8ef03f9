// These tests cover the traffic class, the service level and the partition, and what `doctor` says.

#include <towline/transport/diagnosis.hpp>

#include "transport/backends/fabric/fabric_test.hpp"

namespace towline::test::fabric {
namespace {

class PortSettings : public FabricTest {
 protected:
  void SetUp() override { clear_variables(); }
  void TearDown() override {
    FabricTest::TearDown();
    clear_variables();
  }

  static void clear_variables() {
    for (const char* name :
         {"NCCL_IB_TC", "UCX_IB_TRAFFIC_CLASS", "NCCL_IB_SL", "UCX_IB_SL", "NCCL_IB_PKEY"}) {
      ::unsetenv(name);
    }
  }

  /// Returns the values of a field at both ends of every queue pair that a read uses. The owner's
  /// end counts, since it sends the bytes.
  template <class Field>
  std::set<int> used(Field field, const HostTable& here, const HostTable& there) const {
    const HostPair hosts(here, there, options_);
    std::set<int> values;
    for (const int64_t size : {64 * kKiB, 16 * kMiB}) {
      for (const Flow& flow : hosts.transfer({kHostMemory}, {kHostMemory}, size).flows) {
        values.insert({flow.local.*field, flow.remote.*field});
      }
    }
    return values;
  }
  template <class Field>
  std::set<int> used(Field field, const HostTable& both) const {
    return used(field, both, both);
  }

  static HostTable in_partitions(const std::vector<uint16_t>& keys) {
    return with_ports(first_rails("dgx", 1), [&](PortTable& port) { port.partitions = keys; });
  }

  static std::string spell(const Findings& findings) {
    std::string all;
    for (const Finding& each : findings) all += text(each.topic, ": ", each.what, each.mend, '\n');
    return all;
  }

  AgentOptions options_ = patient_options();
  const HostTable roce_ = first_rails("roce_routed", 1);
  const HostTable infiniband_ = first_rails("dgx", 1);
};

TEST_F(PortSettings, TheClassComesFromTheOptionThenSysfsThenTheEnvironment) {
  constexpr auto kClass = &FlowEnd::traffic_class;
  EXPECT_THAT(used(kClass, roce_), ElementsAre(106));
  EXPECT_THAT(used(kClass, infiniband_), ElementsAre(0));
  ::setenv("UCX_IB_TRAFFIC_CLASS", "96", 1);
  EXPECT_THAT(used(kClass, roce_), ElementsAre(96));
  ::setenv("NCCL_IB_TC", "160", 1);
  EXPECT_THAT(used(kClass, roce_), ElementsAre(160));
  const HostTable configured = with_ports(roce_, [](PortTable& port) { port.traffic_class = 136; });
  EXPECT_THAT(used(kClass, configured), ElementsAre(136));
  options_.traffic_class = 0;
  EXPECT_THAT(used(kClass, configured), ElementsAre(0));
}

TEST_F(PortSettings, TheServiceLevelComesFromTheOptionThenTheEnvironment) {
  constexpr auto kLevel = &FlowEnd::service_level;
  EXPECT_THAT(used(kLevel, infiniband_), ElementsAre(0));
  ::setenv("UCX_IB_SL", "2", 1);
  EXPECT_THAT(used(kLevel, infiniband_), ElementsAre(2));
  ::setenv("NCCL_IB_SL", "3", 1);
  EXPECT_THAT(used(kLevel, infiniband_), ElementsAre(3));
  options_.service_level = 5;
  EXPECT_THAT(used(kLevel, infiniband_), ElementsAre(5));
}

TEST_F(PortSettings, ThePartitionIsOneInWhichBothPortsMayTalk) {
  constexpr auto kKey = &FlowEnd::partition;
  // Two limited members of the default partition cannot talk, and the tenant's key has two indices.
  EXPECT_THAT(used(kKey, in_partitions({0x7fff, 0x8003, 0x8005}), in_partitions({0x7fff, 0x8005})),
              ElementsAre(0x8005));
  EXPECT_THAT(used(kKey, in_partitions({0x0005}), in_partitions({0x8003, 0x8005})),
              ElementsAre(0x0005, 0x8005));
  const HostTable three = in_partitions({0xffff, 0x8003, 0x8005});
  EXPECT_THAT(used(kKey, three), ElementsAre(0xffff));
  ::setenv("NCCL_IB_PKEY", "1", 1);
  EXPECT_THAT(used(kKey, three), ElementsAre(0x8003));
  options_.partition_key = "0x8005";
  EXPECT_THAT(used(kKey, three), ElementsAre(0x8005));
}

TEST_F(PortSettings, PortsWithNoPartitionInCommonSaySo) {
  EXPECT_ERROR(HostPair(in_partitions({0x8003}), in_partitions({0x8005})), Error, "partition");
  options_.partition_key = "0x8009";
  EXPECT_ERROR(HostPair(infiniband_, options_), Error, "partition");
}

TEST_F(PortSettings, DoctorShowsThePairsAndTheClass) {
  options_.traffic_class = 162;
  const ModelledHost owner(with_ports(roce_, [](PortTable& port) { port.name = "far_0"; }),
                           options_);
  show_host(add_host(roce_));
  EXPECT_THAT(spell(diagnose_path(owner.agent.address(), options_)),
              ::testing::ContainsRegex("mlx5_0[^\n]*far_0[^\n]*class 162"));
}

TEST_F(PortSettings, DoctorSaysThatDataDirectIsNotUsed) {
  show_host(add_host(infiniband_));
  EXPECT_THAT(spell(diagnose_host(options_)), ::testing::Not(HasSubstr("Data Direct")));
  show_host(add_host(with_ports(infiniband_, [](PortTable& port) { port.part_id = 4131; })));
  EXPECT_THAT(spell(diagnose_host(options_)), HasSubstr("Data Direct"));
}

}  // namespace
}  // namespace towline::test::fabric
