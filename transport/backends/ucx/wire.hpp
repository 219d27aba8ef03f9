#pragma once

#include <towline/transport/backend/remote_keys.hpp>

// These are the messages of `ucx`. The initiator's offer is empty. `UcxBackend::accept` makes the
// answer on an agent's worker, and `UcxLink` decodes it on the thread that called `Agent::connect`.
// The keys go with each lease: `UcxBackend::export_memory` encodes them on an agent's worker,
// `UcxLink` decodes them on the control thread, and `UcxEndpoint` uses them on the `ucx` thread.

namespace towline::ucx {

/// The keys of a grant, as they cross the wire.
struct UcxKeys {
  /// A window's key is an index into `packed`.
  Nested<KeyWindows> windows;
  /// The packed UCX key of each registered part of the grant.
  Trailing<std::string> packed;
};

/// The keys of a grant, as the initiator keeps them in `Lease::keys` once it has checked them.
struct UcxGrantKeys {
  /// Throws FormatError unless the keys cover `size` bytes. UCX's own packed keys cannot be
  /// checked.
  UcxGrantKeys(UcxKeys keys, uint64_t size)
      : windows(std::move(keys.windows.value), size), packed(std::move(keys.packed)) {
    for (const KeyWindow& window : windows.windows()) {
      if (window.key >= packed.size()) throw FormatError("the grant's keys are damaged");
    }
  }

  RemoteKeys windows;
  std::vector<std::string> packed;
};

struct UcxAnswer {
  std::string worker_address;
  /// The encoded `UcxKeys` of one byte, which the initiator reads to test the path.
  std::string probe_keys;
};

}  // namespace towline::ucx
