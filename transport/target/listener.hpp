#pragma once

#include <functional>
#include <map>
#include <memory>

#include <towline/transport/control/dialer.hpp>
#include <towline/transport/io/acceptor.hpp>

namespace towline {

class IncomingHandshake;

/// Accepts sockets, and passes on those that prove the token in time. It belongs to its loop's
/// thread, but for the constructor and `address`.
class Listener : public std::enable_shared_from_this<Listener> {
 public:
  /// `joins` is true for a data stream of an existing session.
  using Handler = std::function<void(AuthenticatedSocket, bool joins)>;

  /// Binds `options.listen`, or throws. `options` must outlive the loop's threads.
  Listener(Loop& loop, const AgentOptions& options, Handler handler);

  /// What peers should dial.
  const Address& address() const { return address_; }

  /// Starts accepting. The loop then keeps the listener alive until `close`.
  void start();

  /// Also drops the sockets that are in mid-handshake.
  void close();

 private:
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
