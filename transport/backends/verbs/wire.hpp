#pragma once

#include <towline/transport/backend/remote_keys.hpp>
#include <towline/transport/backends/verbs/gid.hpp>

// x

namespace towline::verbs {

/// x
struct QueuePairAddress {
  std::array<uint8_t, 16> gid;
  uint32_t qp_number;
  uint32_t first_psn;
  uint16_t lid;
  uint16_t ethernet;   ///< x
  uint16_t mtu;        ///< x
  uint16_t max_reads;  ///< x
};

/// x
struct RailOffer {
  std::array<uint8_t, 16> gid;
  Gid::Type gid_type;
  Nested<QueuePairAddress> urgent;
  Nested<QueuePairAddress> bulk;
};

struct RailAnswer {
  /// x
  uint32_t port_index;
  Nested<QueuePairAddress> urgent;
  Nested<QueuePairAddress> bulk;
};

/// x
using VerbsKeys = Trailing<Nested<KeyWindows>>;

}  // namespace towline::verbs
