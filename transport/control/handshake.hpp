#pragma once

#include <array>
#include <cstdint>
#include <string_view>

// How every socket starts:
//
//   dialer    -> Greeting
//   listener  -> Greeting
//   dialer    -> Proof      session: 0 for a new one, or the one that a data stream joins
//   listener  -> Proof      session: the one joined, or 0 to refuse the token
//
// The dialer proves first, so a stranger never sees anything derived from the token.

namespace towline {

/// Changes whenever older builds would misread a message.
inline constexpr uint32_t kWireVersion = 2;

enum class SessionId : uint64_t { kNone = 0 };

/// The same in every wire version, so that any two builds can send_lease_message each other apart.
struct Greeting {
  std::array<char, 8> magic;
  uint32_t version;
  std::array<uint8_t, 32> nonce;

  static Greeting fresh();
  bool is_towline() const;
};

using Mac = std::array<uint8_t, 32>;

/// HMAC-SHA-256.
Mac sign(std::string_view key, std::string_view message);

struct Proof {
  SessionId session;
  Mac mac;
};

enum class HandshakeSide : uint8_t { kDialer, kListener };

/// The two greetings of one socket, which every proof is bound to.
struct Handshake {
  Greeting dialer;
  Greeting listener;

  Proof prove(HandshakeSide side, SessionId session, std::string_view token) const;
  bool verify(HandshakeSide side, const Proof& proof, std::string_view token) const;
};

}  // namespace towline
