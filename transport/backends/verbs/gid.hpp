#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

namespace towline::verbs {

/// One filled row of a port's GID table.
struct Gid {
  enum class Type : uint8_t { kInfiniBand, kRoceV1, kRoceV2 };

  int index = 0;
  Type type = Type::kInfiniBand;
  std::array<uint8_t, 16> address{};

  /// "GID 3 (RoCE v2, 10.0.0.1)".
  std::string describe() const;
};

/// The row at `wanted`; or for -1, the first of the most routable: RoCE v2 on IPv4, on IPv6, then
/// on a link-local address, and last RoCE v1. Throws ResourceError when there is none.
Gid choose_gid(std::span<const Gid> table, int wanted);

/// Which of the `own` ports, of which there is at least one, a peer's rail should end at: one on
/// the caller's subnet if there is any, else one of its link layer. Rails are dealt out among
/// equals.
size_t choose_target_port(std::span<const Gid> own, const Gid& initiator, size_t rail);

}  // namespace towline::verbs
