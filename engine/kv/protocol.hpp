#pragma once

#include <towline/transport/rpc/interface.hpp>

// These are the requests that a decode rank sends to a prefill rank's cache. `PullJob` sends them
// on its cache's loop, and `OfferService` answers them on a worker thread. docs/wire.md gives their
// bytes. They carry no version, because the ticket does.
//
// Each request starts with an offer's number. It waits if that offer has not been made yet, and is
// refused once the offer has ended. Prefill reuses pages only after their offer has ended. So the
// bytes of a read can be trusted only once a request that was sent after they landed is answered.

namespace towline::kv {

/// The number of layers, from the first, that may be read.
using ReadyLayers = uint64_t;

struct ClaimReply {
  ReadyLayers ready = 0;
  int64_t tokens = 0;
  /// The prefill cache's serialized `Geometry`.
  std::string_view geometry;
  Trailing<int64_t> pages;
};

/// Asks where the offer's tokens lie. From now on, the offer ends if this connection does.
struct ClaimOffer {
  using Reply = ClaimReply;
  uint64_t number = 0;
};

/// The reply comes once `layer` may be read.
struct AwaitLayer {
  using Reply = ReadyLayers;
  uint64_t number = 0;
  uint64_t layer = 0;
};

/// The reply shows that the offer was still open after the reads so far had landed.
struct ConfirmReads {
  using Reply = ReadyLayers;
  uint64_t number = 0;
};

/// Confirms the last reads, and says that `rank` is done. A stage is done once `readers` of its
/// ranks have said so. The offer ends when the stages that are done have all of its layers, or at
/// once if this rank has failed.
struct FinishPull {
  using Reply = rpc::NoReply;
  uint64_t number = 0;
  int64_t rank = 0;
  int64_t readers = 0;
  /// The reader's stage has this many of the offer's layers, from the model's layer `first_layer`
  /// on.
  int64_t first_layer = 0;
  uint64_t layers = 0;
  /// The pull's serialized `Status` if it has failed, and otherwise empty.
  TrailingBytes failure;
};

/// Each cache serves this under its own name, `OfferSource::name`.
using OfferApi = rpc::Interface<rpc::NoHeader, ClaimOffer, AwaitLayer, ConfirmReads, FinishPull>;

}  // namespace towline::kv
