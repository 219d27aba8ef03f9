#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <numeric>

#include <towline/common/text.hpp>
#include <towline/storage/memory/device.hpp>
#include <towline/transport/agent.hpp>

#include "simulated/fabric/fabric.hpp"
#include "simulated/host_device.hpp"

namespace towline::test::fabric {

inline constexpr std::array kEightGpuHosts = {"dgx",           "hgx",       "roce_routed",
                                              "roce_isolated", "roce_flat", "bonded"};

/// Lists where each tensor of a set lies: on the GPU of that number, or in host memory.
using Places = std::vector<int>;
inline constexpr int kHostMemory = -1;

/// Returns options for `verbs` whose timeouts no test reaches, however loaded the machine is.
inline AgentOptions patient_options() {
  AgentOptions options{.backend = "verbs", .token = "test"};
  options.connect_timeout = options.peer_timeout = options.rail_timeout = std::chrono::seconds(100);
  return options;
}

/// A modelled host with an agent on it. Tests and benchmarks use it from their main thread.
struct ModelledHost {
  explicit ModelledHost(HostTable described, const AgentOptions& options = patient_options())
      : table(std::move(described)), number(add_host(table)), agent(make_agent(options)) {}

  /// Returns a further agent on this host.
  Agent make_agent(const AgentOptions& options = patient_options()) const {
    show_host(number);
    return Agent(options);
  }

  PortName port(std::string name) const { return {number, std::move(name)}; }
  HostDevice& gpu(int index) const { return HostDevice::at(number, table.gpus.at(index).bus_id()); }

  Places all_gpus() const {
    Places places(table.gpus.size());
    std::iota(places.begin(), places.end(), 0);
    return places;
  }

  /// Returns zeroed tensors "t0", "t1"... of that size, each in an allocation of its own.
  TensorSet tensors(const Places& places, int64_t size) const {
    std::vector<Layout::Entry> entries;
    std::vector<Span> spans;
    for (const int place : places) {
      entries.push_back(
          {text('t', spans.size()), View::contiguous({}, {size}, spans.size() * size)});
      const auto made =
          Allocation::create(size, Location::on(place == kHostMemory ? nullptr : &gpu(place)));
      spans.push_back({made->data(), made->size(), made});
    }
    return {std::make_shared<Layout>(std::move(entries)), Memory(std::move(spans))};
  }

  /// These return the most that all GPUs together, and host memory, can move without a crossing, in
  /// bytes per second.
  double gpu_rate() const {
    return rate_of([](const PortTable& each) { return each.takes_gpu_memory; });
  }
  double host_memory_rate() const {
    return rate_of(
        [&](const PortTable& each) { return each.place.socket() == table.memory_socket; });
  }

  /// Adds up the line rates of the ports that are up and that `filter` accepts. The ports of one
  /// PCIe switch count for at most one PCIe link.
  template <class Filter>
  double rate_of(Filter filter) const {
    std::map<int, double> by_switch;
    for (const PortTable& each : table.ports) {
      if (!each.is_up || !filter(each)) continue;
      by_switch[each.place.pci_switch] += each.gigabits * each.bond_members * 1e9 / 8;
    }
    double sum = 0;
    for (const auto& [pci_switch, rate] : by_switch) sum += std::min(rate, kPciLinkRate);
    return sum;
  }

  const HostTable table;
  const int number;
  const Agent agent;
};

/// Two modelled hosts, of which the initiator has connected to the owner.
struct HostPair {
  HostPair(const HostTable& here, const HostTable& there,
           const AgentOptions& options = patient_options())
      : initiator(here, options),
        owner(there, options),
        peer(initiator.agent.connect(owner.agent.address())) {}
  explicit HostPair(const HostTable& both, const AgentOptions& options = patient_options())
      : HostPair(both, both, options) {}

  /// Works like `transfer_at_once`, but first has the rails for these places dialed. A transfer
  /// waits only briefly for a new rail, so on a loaded machine it could otherwise start on another.
  Traffic transfer(const Places& here, const Places& there, int64_t size, bool writes = false,
                   int passes = 1) const {
    dial_rails(here, there);
    return transfer_at_once(here, there, size, writes, passes);
  }

  void dial_rails(const Places& here, const Places& there) const {
    const TensorSet local = initiator.tensors(here, kMiB);
    const Grant grant = owner.agent.expose("dialed", owner.tensors(there, kMiB));
    peer.read("dialed", local).wait();
    while (std::ranges::any_of(peer.rails(), &RailStatus::connecting)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  /// Reads or writes new tensors of that size between these places, in `passes` transfers that are
  /// all under way at once, and returns their traffic.
  Traffic transfer_at_once(const Places& here, const Places& there, int64_t size,
                           bool writes = false, int passes = 1) const {
    const TensorSet local = initiator.tensors(here, size);
    const Grant grant = owner.agent.expose("measured", owner.tensors(there, size), true);
    take_traffic();
    std::vector<Transfer> transfers;
    transfers.reserve(passes);
    for (int pass = 0; pass < passes; ++pass) {
      transfers.push_back(writes ? peer.write("measured", local) : peer.read("measured", local));
    }
    Transfer::all(std::move(transfers)).wait();
    return take_traffic();
  }

  const ModelledHost initiator;
  const ModelledHost owner;
  Peer peer;
};

}  // namespace towline::test::fabric
