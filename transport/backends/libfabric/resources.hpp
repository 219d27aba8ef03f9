#pragma once

#include <towline/transport/backend/dma_buf_scope.hpp>
#include <towline/transport/backends/libfabric/domain.hpp>
#include <towline/transport/backends/libfabric/pairing.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline::libfabric {

/// What the backend `libfabric` shares with its links and target endpoints. Any thread may use it.
struct FabricResources {
  FabricResources(const AgentOptions& agent_options, Counters& agent_counters)
      : options(agent_options), counters(agent_counters) {
    for (const OfferedDevice& device : choice.devices) {
      domains.emplace_back(device, options, counters);
    }
  }

  /// Returns true if the target must poll for the initiator's requests to complete. The fabric
  /// `efa` needs that for each first contact, and for whatever its devices cannot do themselves.
  bool target_polls() const { return choice.fabric != "efa-direct"; }

  /// Registers `regions` of `memory`, which are ordered offsets, on the devices that are nearest to
  /// them. `acquire` is given each device's cache and the spans for that device.
  template <class Acquire>
  NearRegistrations register_near(const Memory& memory, std::span<const Region> regions,
                                  const Acquire& acquire) {
    // Interfaces cannot all reach each other, so they count as equally near, and are paired in
    // order.
    NearRegistrations made{{{memory.size(), PortCosts(domains.size())}}, {}};
    if (choice.is_efa()) made.zones = locality.zones(memory);
    const auto register_on = [&](size_t device) {
      return acquire(domains[device].registrations(),
                     spans_near(device, memory, made.zones, regions));
    };
    if (!memory.on_device() && locality.is_unplaced(made.zones[0])) {
      register_on(0);  // This touches the pages, and so puts them on a node.
      made.zones = locality.zones(memory);
    }
    const DmaBufScope one_export;
    for (size_t device = 0; device < domains.size(); ++device) {
      made.on_device.push_back(register_on(device));
    }
    return made;
  }

  const AgentOptions& options;
  Counters& counters;
  const FabricChoice choice = choose_fabric(options);
  const NicLocality locality{efa_names()};
  std::deque<FabricDomain> domains;
  Loop loop{"towline-fabric"};

 private:
  std::vector<std::string> efa_names() const {
    std::vector<std::string> names;
    for (const OfferedDevice& device : choice.devices) {
      if (choice.is_efa()) names.push_back(device.name);
    }
    return names;
  }
};

}  // namespace towline::libfabric
