#include <boost/asio/connect.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>
#include <fcntl.h>

#include <towline/common/error.hpp>
#include <towline/common/wait.hpp>
#include <towline/transport/control/dialer.hpp>

namespace towline {
namespace {

namespace asio = boost::asio;
using Tcp = asio::ip::tcp;
using boost::system::error_code;

/// Blocking socket calls under one deadline, on the caller's thread.
class Dialer {
 public:
  Dialer(Duration limit, bool interruptible)
      : limit_(limit), deadline_(Clock::now() + limit), interruptible_(interruptible) {}

  Address connect(const Address& address) {
    error_code error;
    const auto endpoints =
        Tcp::resolver(context_).resolve(address.host, std::to_string(address.port), error);
    if (error) throw ConnectionError("the host is unknown: ", error.message());
    error = await([&](auto done) { asio::async_connect(socket_, endpoints, done); });
    if (error == asio::error::connection_refused) {
      throw ConnectionError("connection refused (is anything listening there?)");
    }
    const Tcp::endpoint remote = error ? Tcp::endpoint{} : socket_.remote_endpoint(error);
    if (error) throw ConnectionError(error.message());
    ::fcntl(socket_.native_handle(), F_SETFD, FD_CLOEXEC);
    socket_.set_option(Tcp::no_delay(true), error);
    return {remote.address().to_string(), remote.port()};
  }

  template <class Message>
  Message exchange(const Message& ours) {
    Message theirs{};
    error_code error = await(
        [&](auto done) { asio::async_write(socket_, asio::buffer(&ours, sizeof ours), done); });
    if (!error) {
      error = await([&](auto done) {
        asio::async_read(socket_, asio::buffer(&theirs, sizeof theirs), done);
      });
    }
    if (error) throw ConnectionError("it hung up during the handshake (is it a Towline agent?)");
    return theirs;
  }

  Descriptor release() { return Descriptor(socket_.release()); }

 private:
  template <class Start>
  error_code await(Start start) {
    std::optional<error_code> result;
    start([&](error_code error, const auto& /*detail*/) { result = error; });
    context_.restart();
    while (!result && Clock::now() < deadline_) {
      context_.run_until(std::min(deadline_, Clock::now() + std::chrono::milliseconds(100)));
      if (!result && interruptible_) pause_interruptibly({});
    }
    if (!result) {
      throw ConnectionError("no answer within ", format_duration(limit_),
                            " (is it a Towline agent, and running?)");
    }
    return *result;
  }

  Duration limit_;
  Clock::time_point deadline_;
  bool interruptible_;
  asio::io_context context_{1};
  Tcp::socket socket_{context_};
};

}  // namespace

Authenticated dial(const Address& address, SessionId join, const AgentOptions& options) {
  // A stream may be dialed where errors become values, which would swallow an interruption.
  Dialer dialer(options.connect_timeout, join == SessionId::kNone);
  Address remote = dialer.connect(address);
  Handshake handshake{Greeting::fresh(), {}};
  handshake.listener = dialer.exchange(handshake.dialer);
  if (!handshake.listener.is_towline()) throw ConnectionError("it is not a Towline agent");
  if (handshake.listener.version != kWireVersion) {
    throw MismatchError("its wire version is ", handshake.listener.version, " and this build's is ",
                        kWireVersion);
  }
  const Proof verdict =
      dialer.exchange(handshake.prove(Handshake::Side::kDialer, join, options.token));
  if (verdict.session == SessionId::kNone) {
    throw AccessError("it refused the token (give both sides the same TOWLINE_TOKEN)");
  }
  if (!handshake.verify(Handshake::Side::kListener, verdict, options.token)) {
    throw AccessError("it could not prove that it has the token");
  }
  return {dialer.release(), verdict.session, std::move(remote)};
}

}  // namespace towline
