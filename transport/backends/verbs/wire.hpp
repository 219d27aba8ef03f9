#pragma once

#include <towline/transport/backend/remote_keys.hpp>
#include <towline/transport/backends/verbs/gid.hpp>

// These are the messages of `verbs`. For each rail, `RailLink` sends an offer from the setup loop,
// and `Backend::accept` answers it on a worker. The keys go with each lease:
// `VerbsBackend::export_memory` encodes them on a worker, and `RailLink` decodes them on the
// control thread.

namespace towline::verbs {

/// What the other side needs in order to connect to a queue pair.
struct QueuePairAddress {
  std::array<uint8_t, 16> gid;
  uint32_t qp_number;
  uint32_t first_psn;
  uint16_t lid;
  uint16_t ethernet;   ///< This is 1 if the link layer is Ethernet (RoCE), and 0 for InfiniBand.
  uint16_t mtu;        ///< The port's active MTU, as an `ibv_mtu`.
  uint16_t max_reads;  ///< The number of reads that the queue pair can serve at once.
};

/// The initiator's end of one rail. The target chooses its own port by the GID.
struct RailOffer {
  std::array<uint8_t, 16> gid;
  Gid::Type gid_type;
  Nested<QueuePairAddress> urgent;
  Nested<QueuePairAddress> bulk;
};

struct RailAnswer {
  /// The port that the target chose, as an index into `VerbsKeys`.
  uint32_t port_index;
  Nested<QueuePairAddress> urgent;
  Nested<QueuePairAddress> bulk;
};

/// The keys of a grant: its windows on each of the target's ports. The list is empty for a port
/// that has broken down.
using VerbsKeys = Trailing<Nested<KeyWindows>>;

}  // namespace towline::verbs
