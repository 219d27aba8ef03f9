#pragma once

#include <memory>
#include <span>

#include <towline/common/descriptor.hpp>
#include <towline/common/units.hpp>
#include <towline/transport/io/address.hpp>

namespace towline {

/// Blocking calls on one TCP socket, under one deadline that also covers looking up the host.
/// They throw ConnectionError, or TimeoutError once it has passed. One thread at a time.
class ClientSocket {
 public:
  /// Connects. If `interruptible`, every wait heeds the thread's InterruptScope.
  ClientSocket(const Address& address, Duration limit, bool interruptible = true);
  ~ClientSocket();

  /// Moves the deadline to `limit` from now. It does not revive a socket that has timed out.
  void set_limit(Duration limit);

  /// The far end, in numbers.
  Address remote() const;

  void send(std::span<const std::byte> bytes);
  /// How many came: at least one.
  size_t receive_some(std::span<std::byte> into);

  Descriptor release();

 private:
  struct SocketState;

  std::unique_ptr<SocketState> state_;
};

}  // namespace towline
