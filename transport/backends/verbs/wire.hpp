#pragma once

#include <towline/transport/backend/backend.hpp>
#include <towline/transport/backend/nic_locality.hpp>
#include <towline/transport/backend/remote_keys.hpp>
#include <towline/transport/backends/verbs/port_state.hpp>

// These are the messages of `verbs`. `RailLink` asks for the target's ports, and `dial_rail` makes
// an offer for each rail. `Backend::accept` answers both. The keys go with each lease:
// `VerbsBackend::export_memory` encodes them on a worker, and `RailLink` decodes them on the
// control thread.

namespace towline::verbs {

/// An empty offer for this slot is answered with a `PortTable`. The other slots are for rails.
inline constexpr uint32_t kPortTableSlot = LinkSetup::kSlots - 1;
inline constexpr size_t kMaxPorts = 64;
/// A rail has one urgent queue pair, and at most this many for bulk.
inline constexpr size_t kMaxBulkPairs = 16;

/// All of a host's ports, including those that are down. Their order never changes.
struct PortTable {
  /// True if the option `nic` gave the order. Otherwise the ports go by their PCI addresses.
  bool listed = false;
  std::vector<Nested<PortState>> ports;
};

struct QueuePairAddress {
  uint32_t qp_number;
  uint32_t first_psn;
};

/// One end of a rail. The urgent queue pair comes first.
struct RailEnd {
  Nested<PortState> port;
  std::vector<QueuePairAddress> pairs;
};

/// The initiator's request for a rail, which the target answers with its own `RailEnd`.
struct RailOffer {
  /// An index into the target's `PortTable`.
  uint32_t target_port;
  /// The partition's key, without the bit that marks a full member.
  uint16_t partition;
  RailEnd end;
};

/// The keys of a grant.
struct VerbsKeys {
  /// Where the grant lies, as seen from the target's ports.
  std::vector<Zone> zones;
  /// The grant's windows on each port. The list is empty for a port that cannot reach the grant.
  Trailing<Nested<KeyWindows>> ports;
};

}  // namespace towline::verbs
