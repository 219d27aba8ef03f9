// These tests count what a transfer and a peer cost on a host with many rails.

#include <sched.h>

#include "support/machine.hpp"
#include "transport/backends/fabric/fabric_test.hpp"

namespace towline::test::fabric {
namespace {

using Costs = FabricTest;

TEST_F(Costs, APortThatRefusesAGpuLeavesItToTheOthers) {
  const HostTable able = first_rails("dgx", 3);
  const HostTable picky =
      with_ports(able, [](PortTable& port) { port.takes_gpu_memory = port.rail != 0; });
  for (const bool at_owner : {false, true}) {
    const HostPair hosts(at_owner ? able : picky, at_owner ? picky : able);
    for (const Flow& flow : CheckedTensors(hosts, {0, 1}, {0, 1}, 8 * kMiB).run().flows) {
      EXPECT_NE((at_owner ? flow.remote : flow.local).port, "mlx5_0");
    }
    EXPECT_EQ(hosts.initiator.agent.stats().bytes_staged, 0);
    // The port still carries host memory.
    EXPECT_THAT(port_pairs(hosts.transfer({kHostMemory}, {kHostMemory}, 64 * kMiB)),
                ::testing::Contains("mlx5_0>mlx5_0"));
  }
}

TEST_F(Costs, AGpuThatEveryPortRefusesIsStaged) {
  const HostPair hosts(
      with_ports(first_rails("dgx", 2), [](PortTable& port) { port.takes_gpu_memory = false; }));
  CheckedTensors(hosts, {0}, {1}, 8 * kMiB).run();
  const AgentStats stats = hosts.initiator.agent.stats();
  EXPECT_EQ(stats.bytes_staged, stats.bytes_read);
}

TEST_F(Costs, AnAllocationIsExportedOnceAndRegisteredOnceForEachRail) {
  const HostPair hosts(first_rails("dgx", 8));
  const auto exports = [&] {
    return std::pair(hosts.initiator.gpu(2).exports.load(), hosts.owner.gpu(2).exports.load());
  };
  const auto registrations = [&] {
    return std::pair(hosts.initiator.agent.stats().registrations,
                     hosts.owner.agent.stats().registrations);
  };
  // The first use of a GPU also probes it.
  hosts.dial_rails({2}, {2});
  const auto exported = exports();
  const auto registered = registrations();
  const Grant grant = hosts.owner.agent.expose("w", hosts.owner.tensors({2}, 8 * kMiB));
  const TensorSet local = hosts.initiator.tensors({2}, 8 * kMiB);
  for (int pass = 0; pass < 2; ++pass) hosts.peer.read("w", local).wait();
  EXPECT_EQ(registrations(), std::pair(registered.first + 1, registered.second + 8));
  EXPECT_EQ(exports(), std::pair(exported.first + 1, exported.second + 1));
}

TEST_F(Costs, APeerOnEightRailsTakesFewDescriptors) {
  constexpr int kPeers = 16;
  const HostPair hosts(first_rails("dgx", 8));
  hosts.dial_rails({kHostMemory}, {kHostMemory});
  const Grant grant = hosts.owner.agent.expose("w", hosts.owner.tensors({kHostMemory}, 8 * kMiB));
  const TensorSet local = hosts.initiator.tensors({kHostMemory}, 8 * kMiB);
  const auto queues = [&] {
    return count_objects(hosts.initiator.number).completion_queues +
           count_objects(hosts.owner.number).completion_queues;
  };
  hosts.peer.read("w", local).wait();
  const size_t descriptors = open_descriptors().size();
  const int queues_before = queues();
  std::vector<Peer> peers;
  std::vector<Transfer> reads;
  reads.reserve(kPeers);
  for (int count = 0; count < kPeers; ++count) {
    peers.push_back(hosts.initiator.agent.connect(hosts.owner.agent.address()));
    ASSERT_TRUE(eventually([&] { return rails_up(peers.back()) >= 8; }));
  }
  for (const Peer& peer : peers) reads.push_back(peer.read("w", local));
  Transfer::all(reads).wait();
  // This counts both ends of each connection.
  EXPECT_LE(open_descriptors().size() - descriptors, 3 * kPeers);
  EXPECT_LT(queues() - queues_before, 2 * kPeers);
}

TEST_F(Costs, EachPortIsPostedToFromItsOwnSocket) {
  cpu_set_t allowed;
  ::sched_getaffinity(0, sizeof allowed, &allowed);
  if (CPU_COUNT(&allowed) < 2) GTEST_SKIP() << "each modelled socket needs a processor";
  set_moves_bytes(false);
  for (const int streams : {2, 8}) {
    AgentOptions options = patient_options();
    options.streams = streams;
    const HostPair hosts(first_rails("dgx", 8), options);
    const Places gpus = hosts.owner.all_gpus();
    std::set<std::thread::id> posters;
    for (const Flow& flow : hosts.transfer(gpus, gpus, 32 * kMiB).flows) {
      posters.insert(flow.poster);
      EXPECT_EQ(flow.posted_from_afar, 0) << flow.local.port;
    }
    EXPECT_EQ(posters.size(), streams);
  }
}

TEST_F(Costs, ScatteredPagesShareARequestWhereTheOwnersSideIsContiguous) {
  constexpr int64_t kPages = 1024;
  const HostPair hosts(first_rails("dgx", 2));
  const TensorSet remote = shaped({kPages, 16 * kKiB}, 1);
  const TensorSet local = shaped({kPages, 16 * kKiB});
  const Grant grant = hosts.owner.agent.expose("w", remote, true);
  Dims scattered_rows(kPages);
  for (int64_t row = 0; row < kPages; ++row) scattered_rows[row] = row * 37 % kPages;
  hosts.peer.read("w", local, {.local_rows = scattered_rows}).wait();
  EXPECT_FALSE(holds(local, 1));
  fill(remote, 0);
  hosts.peer.write("w", local, {.local_rows = scattered_rows}).wait();
  EXPECT_TRUE(holds(remote, 1));
  uint64_t requests = 0;
  uint64_t entries = 0;
  for (const Flow& flow : take_traffic().flows) {
    requests += flow.requests;
    entries += flow.gather_entries;
  }
  EXPECT_EQ(entries, 2 * kPages);
  EXPECT_LE(requests, entries / 4);
}

}  // namespace
}  // namespace towline::test::fabric
