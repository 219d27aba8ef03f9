#pragma once

#include <array>
#include <cstdint>
#include <string_view>

// Every socket starts with this exchange:
//
//   dialer    -> Greeting
//   listener  -> Greeting
//   dialer    -> Proof      session: 0 for a new one, or the one that a data stream joins
//   listener  -> Proof      session: the one joined, or 0 to refuse the token
//
// The dialer proves first, so a stranger never sees anything derived from the token.

namespace towline {

/// The version of the protocol. It changes whenever older builds would misread a message.
inline constexpr uint32_t kWireVersion = 4;

enum class SessionId : uint64_t { kNone = 0 };

/// The first message of each side. It is the same in every wire version, so that any two builds can
/// tell that they differ.
struct Greeting {
  std::array<char, 8> magic;
  uint32_t version;
  std::array<uint8_t, 32> nonce;

  static Greeting fresh();
  bool is_towline() const;
};

using Mac = std::array<uint8_t, 32>;

/// Returns the HMAC-SHA-256 of `message` under `key`.
Mac sign(std::string_view key, std::string_view message);

/// The second message of each side, which shows that the sender has the token.
struct Proof {
  SessionId session;
  Mac mac;
};

enum class HandshakeSide : uint8_t { kDialer, kListener };

/// The two greetings of one socket, to which every proof is bound. `dial` uses one on the dialing
/// thread, and the Listener uses one on the control thread.
struct Handshake {
  Greeting dialer;
  Greeting listener;

  Proof prove(HandshakeSide side, SessionId session, std::string_view token) const;
  bool verify(HandshakeSide side, const Proof& proof, std::string_view token) const;
};

}  // namespace towline
