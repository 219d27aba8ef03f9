#pragma once

#include <memory>
#include <string>

#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/transfer.hpp>

namespace towline {

class Connection;

/// A connection to another agent. Any thread may use it. It closes once the last copy is gone and
/// its transfers have ended. After the peer is lost, everything fails with the reason.
class Peer {
 public:
  const std::string& address() const;
  /// "verbs" or "tcp".
  const std::string& backend() const;
  /// The device or sockets in use, and why any better backend was passed over.
  const std::string& route() const;
  bool connected() const;

  /// Fills each tensor of `into` from the tensor of the same name in the peer's grant.
  /// It does not wait for the peer: an unknown name or a mismatch fails the transfer, before any
  /// byte moves. The transfer holds `into`'s memory until it ends.
  Transfer read(std::string grant, TensorSet into, TransferOptions options = {}) const;

  /// Copies each tensor of `from` to the tensor of the same name in the peer's writable grant.
  Transfer write(std::string grant, TensorSet from, TransferOptions options = {}) const;

  /// Asks the peer's Service of that name, and waits for its answer.
  std::string call(std::string_view service, std::string_view request) const;
  /// As `call`, in order with it, but the answer and any error are dropped.
  void send(std::string_view service, std::string_view request) const;

  /// Fails the transfers under way and disconnects.
  void close() const;

 private:
  friend class Agent;
  Peer(std::shared_ptr<const void> agent, const std::shared_ptr<Connection>& connection);

  std::shared_ptr<const void> agent_;
  std::shared_ptr<Connection> connection_;
};

}  // namespace towline
