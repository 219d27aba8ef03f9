#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace towline {

/// A host and a port. Whatever listens or dials parses its address with this type, on any thread.
struct Address {
  std::string host;
  uint16_t port = 0;

  /// Parses "node0:7700" or "[::1]:7700", or throws InvalidArgumentError. An empty host means
  /// loopback. The port is required unless there is a `default_port`.
  static Address parse(std::string_view spelled, std::optional<uint16_t> default_port = {});

  std::string str() const;
  /// Returns true if the host is spelled as a loopback address. It does not look the name up.
  bool is_loopback() const;
};

}  // namespace towline
