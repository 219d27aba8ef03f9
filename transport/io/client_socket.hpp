#pragma once

#include <memory>
#include <span>

#include <towline/common/descriptor.hpp>
#include <towline/common/units.hpp>
#include <towline/transport/io/address.hpp>

namespace towline {

/// Makes blocking calls on one TCP socket, under one deadline that also covers looking up the host.
/// The calls throw ConnectionError, or TimeoutError once the deadline has passed.
///
/// The control channel's `dial` uses it, as do the engine's HttpClient and TlsStream, and
/// `await_listener` in launch.cpp. It runs on its caller's thread, and only one thread at a time
/// may use it.
class ClientSocket {
 public:
  /// Connects. If `interruptible`, every wait heeds the thread's InterruptScope.
  ClientSocket(const Address& address, Duration limit, bool interruptible = true);
  ~ClientSocket();

  /// Moves the deadline to `limit` from now. It does not revive a socket that has timed out.
  void set_limit(Duration limit);

  /// Returns the numeric address of the far end.
  Address remote() const;

  void send(std::span<const std::byte> bytes);
  /// Waits for at least one byte, and returns the number received.
  size_t receive_some(std::span<std::byte> into);

  Descriptor release();

 private:
  struct SocketState;

  std::unique_ptr<SocketState> state_;
};

}  // namespace towline
