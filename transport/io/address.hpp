#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace towline {

/// A host and a port.
struct Address {
  std::string host;
  uint16_t port = 0;

  /// Reads "node0:7700" or "[::1]:7700". An empty host is loopback.
  /// Without a `default_port`, the port must be there.
  static Address parse(std::string_view spelled, std::optional<uint16_t> default_port = {});

  std::string str() const;
  /// Whether the host is spelled as one that only this machine can reach.
  bool is_loopback() const;
};

}  // namespace towline
