#pragma once

#include <towline/transport/backend/remote_keys.hpp>
#include <towline/transport/backends/shm/local_socket.hpp>

// How two processes meet. The initiator listens at a fresh name for as long as its offer is out.
// The owner connects and sends one parcel: the lifeline, then the streams. The parcel's label is a
// secret that the answer repeats, since any process on the host could connect.

namespace towline::shm {

struct ShmOffer {
  SocketName name;
  uint64_t streams;
  uint64_t sample;  ///< The initiator's guard page, which the owner also tries reading.
};

struct ShmAnswer {
  uint64_t label;
  uint64_t fetches;  ///< Not 0 if it could.
  uint64_t sample;
};

/// x
struct ShmKeys {
  /// x
  Nested<KeyWindows> windows;
  /// x
  Nested<Trailing<Region>> files;
  /// x
  IfPresent<uint64_t> label;
};

}  // namespace towline::shm
