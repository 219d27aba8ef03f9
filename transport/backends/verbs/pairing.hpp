#pragma once

#include <towline/transport/backend/rail_choice.hpp>
#include <towline/transport/backends/verbs/wire.hpp>

// These functions compare two hosts' ports. `RailLink` and `dial_rail` call them. They keep no
// state, so any thread may call them.

namespace towline::verbs {

/// Counts a host's ports of one link layer, including those that are down.
int64_t count_ports(const PortTable& table, bool ethernet, size_t among_first = SIZE_MAX);

/// Returns the first partition in which the two ports may talk, or 0 if there is none. Two limited
/// members may not.
uint16_t shared_partition(const PortState& local, const PortState& remote);

/// Lists the pairs of ports that might reach each other, for `choose_rails`.
///
/// Two ports are alike if they have the same PCI address on hosts that share most of those. On
/// other hosts they are alike if they have the same position among equally many ports of their link
/// layer, or in the lists that `nic` gave on both sides. Ports that are down keep their positions.
/// Where no ports are alike, `seed` varies the choice, so it should differ from host to host.
std::vector<RailCandidate> list_candidates(const PortTable& local, const PortTable& remote,
                                           uint32_t seed);

/// Says why `list_candidates` found no pair.
std::string explain_no_candidates(const PortTable& local, const PortTable& remote);

/// Returns the number of bulk queue pairs that a rail needs to fill its ports.
size_t count_bulk_pairs(const PortState& local, const PortState& remote);

}  // namespace towline::verbs
