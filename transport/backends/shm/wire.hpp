#pragma once

#include <towline/common/local_socket.hpp>
#include <towline/transport/backend/remote_keys.hpp>

// These are the messages of `shm`. `ShmBackend::connect` sends the offer on the thread that called
// `Agent::connect`, and `ShmBackend::accept` answers it on a worker. The keys go with each lease:
// `export_grant` encodes them on a worker, and `ShmLink` decodes them on the control thread.
//
// The initiator listens at a fresh name for as long as its offer is out. The target connects and
// sends one message of descriptors: the fence socket, and then the streams. That message's label is
// a secret which the answer repeats, since any process on the host could connect.

namespace towline::shm {

struct ShmOffer {
  SocketName name;
  uint64_t streams;
  uint64_t sample;  ///< The initiator's guard page, which the target also tries reading.
};

struct ShmAnswer {
  uint64_t label;
  uint64_t fetches;  ///< This is 1 if the target can read the initiator's memory, and 0 if not.
  uint64_t sample;
};

/// The keys of a grant on `shm`.
struct ShmKeys {
  /// A window's key is 0 for private memory, or 1 plus the index of the file that holds its bytes.
  Nested<KeyWindows> windows;
  /// The region at which the target has each file mapped.
  Nested<Trailing<Region>> files;
  /// The label of the `DescriptorMessage` that holds the files. It is absent if none was sent.
  IfPresent<uint64_t> label;
};

}  // namespace towline::shm
