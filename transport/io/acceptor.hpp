#pragma once

#include <boost/asio/ip/tcp.hpp>

#include <towline/transport/io/address.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline {

/// A listening TCP socket, for an agent's `Listener` and a pool node's monitor. Any thread may
/// construct it, and from then on it belongs to its loop's thread.
class Acceptor : public std::enable_shared_from_this<Acceptor> {
 public:
  using Socket = boost::asio::ip::tcp::socket;

  /// Binds, or throws ResourceError.
  Acceptor(Loop& loop, const Address& wanted);

  /// Returns the address that peers should dial. For a wildcard, the host is this machine's name.
  const Address& address() const { return address_; }

  /// Passes each accepted socket to `handler`, until `close` is called.
  void accept(std::function<void(Socket)> handler);
  void close();

 private:
  void accept_next();
  void accept_one();

  boost::asio::ip::tcp::acceptor acceptor_;
  Timer retry_timer_;
  Address address_;
  std::function<void(Socket)> handler_;
};

}  // namespace towline
