#include <boost/asio/bind_allocator.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/host_name.hpp>
#include <fcntl.h>

#include <towline/common/error.hpp>
#include <towline/transport/io/acceptor.hpp>
#include <towline/transport/io/tcp_options.hpp>

namespace towline {

Acceptor::Acceptor(Loop& loop, const Address& wanted)
    : acceptor_(loop.context()), retry_timer_(loop) {
  namespace ip = boost::asio::ip;
  try {
    const auto found =
        ip::tcp::resolver(loop.context()).resolve(wanted.host, std::to_string(wanted.port), {});
    const ip::tcp::endpoint endpoint = *found.begin();
    acceptor_.open(endpoint.protocol());
    ::fcntl(acceptor_.native_handle(), F_SETFD, FD_CLOEXEC);
    acceptor_.set_option(ip::tcp::acceptor::reuse_address(true));
    acceptor_.bind(endpoint);
    acceptor_.listen();
    acceptor_.non_blocking(true);
    // Without this option, `accept` blocks for the next caller when one has already given up.
    acceptor_.set_option(ip::tcp::acceptor::enable_connection_aborted(true));
  } catch (const boost::system::system_error& error) {
    throw ResourceError("cannot listen on ", wanted.str(), ": ", error.code().message());
  }
  const ip::tcp::endpoint bound = acceptor_.local_endpoint();
  address_ = {bound.address().is_unspecified() ? ip::host_name() : bound.address().to_string(),
              bound.port()};
}

void Acceptor::accept(std::function<void(Socket)> handler) {
  if (!acceptor_.is_open()) return;
  handler_ = std::move(handler);
  accept_next();
}

void Acceptor::accept_next() {
  if (!acceptor_.is_open()) return;
  // The wait is allocated from the reserve, because failing to start it would leave the port deaf.
  acceptor_.async_wait(
      Socket::wait_read,
      boost::asio::bind_allocator(std::pmr::polymorphic_allocator<std::byte>(reserve()),
                                  [self = shared_from_this()](boost::system::error_code /*error*/) {
                                    self->accept_one();
                                  }));
}

// This accepts synchronously, because Asio's asynchronous accept drops its handler if there is no
// memory for the new socket.
void Acceptor::accept_one() {
  if (!acceptor_.is_open()) return;
  boost::system::error_code error;
  // If there is no memory for a caller, its socket is closed.
  static_cast<void>(attempt([&] {
    Socket socket = acceptor_.accept(error);
    if (error) return;
    ::fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
    set_tcp_options(socket);
    handler_(std::move(socket));
  }));
  // An error most likely means that descriptors have run out, so retrying at once would only spin.
  const auto pause = [&] {
    retry_timer_.start(std::chrono::milliseconds(100),
                       [self = shared_from_this()] { self->accept_next(); });
  };
  if (!error || error == boost::asio::error::would_block || !attempt(pause).ok()) accept_next();
}

void Acceptor::close() {
  boost::system::error_code ignored;
  // The socket is shut down first, because a forked child's copy would keep the port listening.
  ::shutdown(acceptor_.native_handle(), SHUT_RDWR);
  acceptor_.close(ignored);
  retry_timer_.cancel();
  handler_ = nullptr;
}

}  // namespace towline
