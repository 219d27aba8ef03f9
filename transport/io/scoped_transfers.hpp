#pragma once

#include <towline/transport/transfer.hpp>

namespace towline {

/// A list of transfers that are cancelled when it is destroyed, so that none touches its memory
/// after an exception. `Collective`, `PullJob`, `Store` and `LayerLoader` use it, each from one
/// thread at a time.
struct ScopedTransfers : std::vector<Transfer> {
  ScopedTransfers() = default;
  ScopedTransfers(ScopedTransfers&&) = default;
  ~ScopedTransfers() { cancel(); }

  /// Stops the transfers that have not ended, and blocks until they have.
  void cancel() const {
    for (const Transfer& transfer : *this) transfer.request_stop();
    for (const Transfer& transfer : *this) transfer.cancel();
  }
};

}  // namespace towline
