#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

// `read_port` and `check_host` choose a port's GID with this. It keeps no state, so any thread may
// call it.

namespace towline::verbs {

/// One filled row of a port's GID table.
struct Gid {
  enum class Type : uint8_t { kInfiniBand, kRoceV1, kRoceV2 };

  int index = 0;
  Type type = Type::kInfiniBand;
  std::array<uint8_t, 16> address{};

  bool operator==(const Gid&) const = default;
  bool is_ipv4() const;
  /// Returns a description such as "GID 3 (RoCE v2, 10.0.0.1)".
  std::string describe() const;
};

/// Returns the row whose index is `wanted`. For -1, it returns the first of the most routable rows:
/// RoCE v2 on IPv4, then on IPv6, then on a link-local address, and last RoCE v1. Throws
/// ResourceError if there is no such row.
Gid choose_gid(std::span<const Gid> table, int wanted);

}  // namespace towline::verbs
