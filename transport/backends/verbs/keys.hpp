#pragma once

#include <towline/transport/backends/verbs/wire.hpp>

// These are the keys that a transfer needs on each side. `RailLink` makes them, on the control
// thread for a lease and on the caller's for a batch. `SendQueue` reads them on a posting thread.

namespace towline::verbs {

/// The type of `Lease::keys` on verbs.
struct GrantKeys {
  /// Parses the `VerbsKeys` of a grant of `size` bytes. Throws FormatError.
  static GrantKeys parse(std::string_view encoded, uint64_t size);

  std::vector<Zone> zones;
  /// The keys for each of the target's ports. A port that cannot reach the grant has none.
  std::vector<std::optional<RemoteKeys>> ports;
};

/// `Batch::hold` on verbs is a shared pointer to this.
struct BatchKeys {
  std::vector<Zone> zones;
  /// The registrations on each local port. Those of a far port are made when it is first used, by
  /// its own posting thread.
  std::vector<std::optional<RegisteredMemory>> ports;
};

}  // namespace towline::verbs
