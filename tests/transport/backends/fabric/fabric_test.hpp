#pragma once

#include <algorithm>
#include <set>

#include "simulated/fabric/host_pair.hpp"
#include "support/expect.hpp"
#include "support/patterns.hpp"

// The tests in this folder run the backend `verbs` on the modelled fabric. They assert on counts
// and on the model's own clock, and never on this machine's speed.

namespace towline::test::fabric {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

/// Fails a test that has misused verbs, or has left a device open.
class FabricTest : public ::testing::Test {
 protected:
  void TearDown() override {
    EXPECT_TRUE(eventually([] { return attempt(reset).ok(); })) << "a device is still open";
    EXPECT_THAT(take_misuses(), IsEmpty());
  }
};

/// The least share of the modelled rate that a transfer must reach.
inline constexpr double kLeastShare = 0.95;
/// Transfers whose rate is measured have this much in each tensor, and move no bytes.
inline constexpr int64_t kMeasured = 256 * kMiB;

/// Returns the table with `change` applied to each of its ports.
template <class Change>
HostTable with_ports(HostTable table, Change change) {
  std::ranges::for_each(table.ports, change);
  return table;
}

inline HostTable with_port_down(HostTable table, std::string_view name) {
  std::ranges::find(table.ports, name, &PortTable::name)->is_up = false;
  return table;
}

/// Returns a host that has only its first few rails.
inline HostTable first_rails(std::string_view name, int count) {
  HostTable table = host_table(name);
  std::erase_if(table.ports,
                [&](const PortTable& port) { return port.rail < 0 || port.rail >= count; });
  std::erase_if(table.gpus, [&](const PciPlace& gpu) { return gpu.pci_switch >= count; });
  return table;
}

/// Returns the pairs of ports that carried bytes, each as "LOCAL>REMOTE".
inline std::set<std::string> port_pairs(const Traffic& traffic) {
  std::set<std::string> pairs;
  for (const Flow& flow : traffic.flows) pairs.insert(text(flow.local.port, '>', flow.remote.port));
  return pairs;
}

inline size_t rails_up(const Peer& peer) {
  return std::ranges::count(peer.rails(), "", &RailStatus::problem);
}

inline std::ostream& operator<<(std::ostream& out, const Traffic& traffic) {
  for (const Flow& flow : traffic.flows) {
    out << "\n  GPU " << flow.local.gpu << ", " << flow.local.port << " > " << flow.remote.port
        << ", GPU " << flow.remote.gpu << ": " << format_bytes(flow.bytes) << " on queue pair "
        << flow.queue_pair;
  }
  return out;
}

/// Tensors with known bytes on both hosts of a pair, for transfers that are checked end to end.
struct CheckedTensors {
  CheckedTensors(const HostPair& hosts, const Places& here, const Places& there, int64_t size)
      : peer(hosts.peer),
        local(hosts.initiator.tensors(here, size)),
        remote(hosts.owner.tensors(there, size)),
        grant(hosts.owner.agent.expose("checked", remote, true)) {
    hosts.dial_rails(here, there);
  }

  Transfer start(bool writes = false) {
    fill(writes ? local : remote, ++seed);
    take_traffic();
    return writes ? peer.write("checked", local) : peer.read("checked", local);
  }

  Traffic finish(const Transfer& transfer) const {
    transfer.wait();
    EXPECT_TRUE(holds(local, seed) && holds(remote, seed));
    return take_traffic();
  }

  Traffic run(bool writes = false) { return finish(start(writes)); }

  Peer peer;
  TensorSet local;
  TensorSet remote;
  Grant grant;
  uint64_t seed = 0;
};

}  // namespace towline::test::fabric
