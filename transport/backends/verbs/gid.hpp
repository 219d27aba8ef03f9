#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

// These functions choose a port's GID when `VerbsDevice` opens it, and the target's port when the
// backend accepts a rail. `check_host` also uses them. They keep no state, so any thread may call
// them.

namespace towline::verbs {

/// One filled row of a port's GID table.
struct Gid {
  enum class Type : uint8_t { kInfiniBand, kRoceV1, kRoceV2 };

  int index = 0;
  Type type = Type::kInfiniBand;
  std::array<uint8_t, 16> address{};

  /// Returns a description such as "GID 3 (RoCE v2, 10.0.0.1)".
  std::string describe() const;
};

/// Returns the row whose index is `wanted`. For -1, it returns the first of the most routable rows:
/// RoCE v2 on IPv4, then on IPv6, then on a link-local address, and last RoCE v1. Throws
/// ResourceError if there is no such row.
Gid choose_gid(std::span<const Gid> table, int wanted);

/// Returns the index of the port in `own` at which a peer's rail should end. It prefers a port on
/// the initiator's subnet, and then one of the same link layer. Rails are dealt out among equally
/// good ports. `own` must not be empty.
size_t choose_target_port(std::span<const Gid> own, const Gid& initiator, size_t rail);

}  // namespace towline::verbs
