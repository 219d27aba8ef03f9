#include <towline/common/error.hpp>
#include <towline/transport/control/dialer.hpp>
#include <towline/transport/io/client_socket.hpp>

namespace towline {
namespace {

template <class Message>
Message send_and_receive(ClientSocket& socket, const Message& ours) try {
  socket.send(std::as_bytes(std::span(&ours, 1)));
  Message theirs{};
  for (std::span<std::byte> rest = std::as_writable_bytes(std::span(&theirs, 1)); !rest.empty();) {
    rest = rest.subspan(socket.receive_some(rest));
  }
  return theirs;
} catch (const ConnectionError&) {
  throw ConnectionError("it hung up during the handshake (is it a Towline agent?)");
}

}  // namespace

AuthenticatedSocket dial(const Address& address, SessionId join, const AgentOptions& options) try {
  // Only a new session's dial can be interrupted. A stream may be dialed where errors become
  // values, which would swallow the interruption.
  ClientSocket socket(address, options.connect_timeout, join == SessionId::kNone);
  Address remote = socket.remote();
  Handshake handshake{Greeting::fresh(), {}};
  handshake.listener = send_and_receive(socket, handshake.dialer);
  if (!handshake.listener.is_towline()) throw ConnectionError("it is not a Towline agent");
  if (handshake.listener.version != kWireVersion) {
    throw MismatchError("its wire version is ", handshake.listener.version, " and this build's is ",
                        kWireVersion);
  }
  const Proof reply =
      send_and_receive(socket, handshake.prove(HandshakeSide::kDialer, join, options.token));
  if (reply.session == SessionId::kNone) {
    throw AccessError("it refused the token (give both sides the same TOWLINE_TOKEN)");
  }
  if (!handshake.verify(HandshakeSide::kListener, reply, options.token)) {
    throw AccessError("it could not prove that it has the token");
  }
  return {socket.release(), reply.session, std::move(remote)};
} catch (const TimeoutError& error) {
  throw ConnectionError(error.what(), " (is it a Towline agent, and running?)");
}

}  // namespace towline
