#pragma once

#include <boost/asio/ip/tcp.hpp>

#include <towline/transport/io/address.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline {

/// A listening TCP socket. It belongs to its loop's thread, but for the constructor.
class Acceptor : public std::enable_shared_from_this<Acceptor> {
 public:
  using Socket = boost::asio::ip::tcp::socket;

  /// Binds, or throws ResourceError.
  Acceptor(Loop& loop, const Address& wanted);

  /// What peers should dial: for a wildcard, the host's name.
  const Address& address() const { return address_; }

  /// Hands over each caller, until `close`.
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
