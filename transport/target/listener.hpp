#pragma once

#include <functional>
#include <map>
#include <memory>

#include <towline/transport/control/dialer.hpp>
#include <towline/transport/io/acceptor.hpp>

namespace towline {

/// The listener accepts sockets, and passes to its handler those that prove the token in time.
/// Server creates and starts it on the user's thread. It then belongs to its loop's thread (the
/// control thread), though any thread may call `address`.
class Listener : public std::enable_shared_from_this<Listener> {
 public:
  /// Receives each authenticated socket. `joins` is true for a data stream of an existing session.
  using Handler = std::function<void(AuthenticatedSocket, bool joins)>;

  /// Binds `options.listen`, or throws. `options` must outlive the loop's threads.
  Listener(Loop& loop, const AgentOptions& options, Handler handler);

  /// Returns the address that peers should dial.
  const Address& address() const { return address_; }

  /// Starts accepting. The loop then keeps the listener alive until `close`.
  void start();

  /// Stops accepting, and drops the sockets that are in mid-handshake.
  void close();

 private:
  class IncomingHandshake;

  void start_handshake(boost::asio::ip::tcp::socket socket);

  Loop& loop_;
  const AgentOptions& options_;
  const std::string reader_token_;
  Handler handler_;
  const std::shared_ptr<Acceptor> acceptor_;
  const Address address_;
  uint64_t last_number_ = 0;
  std::map<uint64_t, std::shared_ptr<IncomingHandshake>> handshakes_;
};

}  // namespace towline
