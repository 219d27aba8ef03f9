#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include <towline/common/random.hpp>
#include <towline/transport/control/handshake.hpp>

namespace towline {
namespace {

constexpr std::array kMagic = std::to_array("TOWLINE");

}  // namespace

Greeting Greeting::fresh() { return {kMagic, kWireVersion, random_value<decltype(nonce)>()}; }

bool Greeting::is_towline() const { return magic == kMagic; }

Proof Handshake::prove(Side side, SessionId session, std::string_view token) const {
  const std::string signed_bytes =
      Encoder().put(side).put(dialer).put(listener).put(session).take();
  Proof proof{session, {}};
  if (HMAC(EVP_sha256(), token.data(), static_cast<int>(token.size()),
           reinterpret_cast<const unsigned char*>(signed_bytes.data()), signed_bytes.size(),
           proof.mac.data(), nullptr) == nullptr) {
    throw ResourceError("OpenSSL cannot compute HMAC-SHA-256");
  }
  return proof;
}

bool Handshake::verify(Side side, const Proof& proof, std::string_view token) const {
  const Proof expected = prove(side, proof.session, token);
  return CRYPTO_memcmp(expected.mac.data(), proof.mac.data(), proof.mac.size()) == 0;
}

}  // namespace towline
