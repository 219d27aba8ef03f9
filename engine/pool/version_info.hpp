#pragma once

#include <cstdint>
#include <string>

namespace towline {

/// The port of a pool address that states none.
inline constexpr uint16_t kDefaultPoolPort = 7700;

/// One version of one name in a pool. A name's versions count from 1.
struct VersionInfo {
  std::string name;
  uint64_t version = 0;
  uint64_t tensors = 0;
  uint64_t nbytes = 0;

  bool operator==(const VersionInfo&) const = default;
};

}  // namespace towline
