#pragma once

#include <towline/common/descriptor.hpp>
#include <towline/transport/control/handshake.hpp>
#include <towline/transport/io/address.hpp>
#include <towline/transport/options.hpp>

namespace towline {

/// A socket whose two ends have proved the token.
struct AuthenticatedSocket {
  Descriptor socket;
  SessionId session = SessionId::kNone;
  /// The far end, in numbers: a host name may stand for several machines.
  Address remote;
  /// True at the listener when the dialer proved only the readers' token.
  bool reader = false;
};

/// Connects, and starts a session or joins one. Blocks for at most `options.connect_timeout`.
AuthenticatedSocket dial(const Address& address, SessionId join, const AgentOptions& options);

}  // namespace towline
