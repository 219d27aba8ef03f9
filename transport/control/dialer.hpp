#pragma once

#include <towline/common/descriptor.hpp>
#include <towline/transport/control/handshake.hpp>
#include <towline/transport/io/address.hpp>
#include <towline/transport/options.hpp>

namespace towline {

/// A socket whose two ends have proved the token. `dial` returns one to the initiator, and the
/// Listener hands one to the target's Server.
struct AuthenticatedSocket {
  Descriptor socket;
  SessionId session = SessionId::kNone;
  /// The numeric address of the far end. A host name would not do, since it may stand for several
  /// machines.
  Address remote;
  /// True at the listener when the dialer proved only the readers' token.
  bool reader = false;
};

/// Connects, and starts a session or joins the session `join`. Blocks for at most
/// `options.connect_timeout`. Connection calls it on the thread that called `Agent::connect`, or on
/// a background dialer when a route falls back to `tcp`.
AuthenticatedSocket dial(const Address& address, SessionId join, const AgentOptions& options);

}  // namespace towline
