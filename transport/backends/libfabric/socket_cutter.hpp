#pragma once

#include <sys/types.h>

#include <array>
#include <span>
#include <string_view>

namespace towline::libfabric {

/// Shuts down the sockets at one address, on which an endpoint of a sockets provider listens. When
/// such an endpoint is closed, libfabric forgets any connection whose greeting it has not read. Its
/// descriptor then leaks, and some releases crash when the greeting comes. So `FabricEndpoint` cuts
/// the connections first, and lets the provider notice. It belongs to the backend's loop, which
/// alone makes the provider open or close those sockets.
class SocketCutter {
 public:
  /// `address` holds a `sockaddr`.
  explicit SocketCutter(std::string_view address);
  SocketCutter(const SocketCutter&) = delete;
  SocketCutter& operator=(const SocketCutter&) = delete;
  /// Closes the connections that are still open, so the endpoint must have been closed by then.
  ~SocketCutter();

  /// Returns true while one of the connections that were cut is still open.
  bool any_open() const;

 private:
  struct CutSocket {
    int descriptor = -1;
    /// This tells the socket from a later one that has the same descriptor.
    ino_t inode = 0;

    bool is_open() const;
  };

  /// An endpoint has at most one connection from each of the peer's devices.
  std::array<CutSocket, 256> room_;
  std::span<CutSocket> connections_;
};

}  // namespace towline::libfabric
