#pragma once

#include <towline/transport/backend/nic_locality.hpp>

// A link calls this function to decide which of its ports talks to which of the peer's. It keeps no
// state, so any thread may call it.

namespace towline {

/// The two ends of a rail, as indices into each host's list of ports.
struct PortPair {
  uint32_t local = 0;
  uint32_t remote = 0;

  auto operator<=>(const PortPair&) const = default;
};

/// Two working ports that might reach each other.
struct RailCandidate {
  PortPair ports;
  /// The ports' line rates, in bytes per second.
  uint64_t local_rate = 0;
  uint64_t remote_rate = 0;
  bool same_subnet = true;
  /// True if the ports hold the same position in their hosts. On a rail-optimised fabric they then
  /// share a switch.
  bool alike = false;
  /// The remote port's position less the local port's. Equally good pairs take turns by it, so that
  /// different GPUs and different hosts choose different ports.
  int64_t offset = 0;
};

/// Returns the rails for bytes that move between memory with the costs `here` and `there`.
///
/// It takes the pairs that are nearest on both ends together, and of those first the ones on one
/// subnet, and then like with like. A port gets more than one partner only if it is faster than
/// they are. Farther pairs are added while the rate is under half that of the fastest pair. If the
/// nearest port is not among the candidates, the next nearest share its load.
std::vector<PortPair> choose_rails(std::span<const RailCandidate> candidates, const PortCosts& here,
                                   const PortCosts& there);

}  // namespace towline
