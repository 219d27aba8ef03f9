#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <netinet/tcp.h>

#include <string_view>

// ClientSocket and Acceptor call this on each connected socket, on their own threads.

namespace towline {

/// Turns Nagle's delay off. A connection that never leaves this host also gets Reno in place of the
/// system's congestion control: it has no network to protect, and BBR's pacing timers make a large
/// read over loopback up to three times slower. A failure is ignored, since it only costs speed.
template <class Socket>
void set_tcp_options(Socket& socket) {
  boost::system::error_code ignored;
  socket.set_option(boost::asio::ip::tcp::no_delay(true), ignored);
  const auto remote = socket.remote_endpoint(ignored).address();
  if (remote.is_loopback() || remote == socket.local_endpoint(ignored).address()) {
    constexpr std::string_view kReno = "reno";
    ::setsockopt(socket.native_handle(), IPPROTO_TCP, TCP_CONGESTION, kReno.data(), kReno.size());
  }
}

}  // namespace towline
