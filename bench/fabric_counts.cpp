// Prints what `verbs` costs between two modelled hosts with eight GPUs and eight rails:
// descriptors, registrations, dma-buf exports, and bytes that take a needless detour.

#include <filesystem>
#include <iostream>

#include "simulated/fabric/host_pair.hpp"

namespace {

using namespace towline;
using namespace towline::test::fabric;

int64_t count_descriptors() {
  return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
}

void print_descriptors() {
  constexpr int kPeers = 64;
  const HostPair hosts(host_table("dgx"));
  const int64_t before = count_descriptors();
  std::vector<Peer> peers;
  while (peers.size() < kPeers) {
    peers.push_back(hosts.initiator.agent.connect(hosts.owner.agent.address()));
  }
  std::cout << "Descriptors for each peer on " << peers.back().rails().size()
            << " modelled rails, both ends together (target: at most 3): "
            << static_cast<double>(count_descriptors() - before) / kPeers << '\n';
}

void print_registrations() {
  const HostPair hosts(host_table("dgx"));
  // The first use of a GPU also probes it.
  hosts.transfer({0}, {0}, kMiB);
  const auto counts = [&] {
    return std::array{hosts.owner.agent.stats().registrations,
                      hosts.initiator.agent.stats().registrations,
                      hosts.owner.gpu(0).exports.load()};
  };
  const auto before = counts();
  const Grant grant = hosts.owner.agent.expose("w", hosts.owner.tensors({0}, kGiB));
  const TensorSet local = hosts.initiator.tensors({0}, kGiB);
  hosts.peer.read("w", local).wait();
  const auto first = counts();
  hosts.peer.read("w", local).wait();
  const auto second = counts();
  std::cout << "Registrations for one allocation on a GPU, on 8 modelled rails (target: 1 for each "
            << "rail): " << first[0] - before[0] << " at the owner, from " << first[2] - before[2]
            << " dma-buf, and " << first[1] - before[1] << " at the reader; "
            << second[0] - first[0] + second[1] - first[1] << " on a repeat\n";
}

void print_crossings(const char* name) {
  const HostPair hosts(host_table(name));
  const Places gpus = hosts.owner.all_gpus();
  uint64_t total = 0;
  uint64_t needless = 0;
  const auto count = [&](const Places& here, const Places& there, bool must_cross_rails) {
    const Traffic traffic = hosts.transfer_at_once(here, there, 64 * kMiB);
    total += traffic.bytes();
    needless += traffic.bytes([&](const Flow& flow) {
      return flow.crosses_switch || flow.crosses_socket || (flow.crosses_rail && !must_cross_rails);
    });
  };
  count(gpus, gpus, false);
  count({kHostMemory}, {kHostMemory}, false);
  if (hosts.owner.table.rails_cross) count(gpus, {gpus.rbegin(), gpus.rend()}, true);
  std::cout << "Bytes that needlessly cross a rail, a PCIe switch or a socket, on modelled " << name
            << " hosts (target: none): " << needless << " of " << format_bytes(total) << '\n';
}

}  // namespace

int main() try {
  set_moves_bytes(false);
  print_descriptors();
  print_registrations();
  for (const char* name : kEightGpuHosts) print_crossings(name);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "fabric_counts: " << error.what() << '\n';
  return 1;
}
