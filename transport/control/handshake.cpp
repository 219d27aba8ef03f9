#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include <towline/common/codec.hpp>
#include <towline/common/random.hpp>
#include <towline/transport/control/handshake.hpp>

namespace towline {
namespace {

constexpr std::array kMagic = std::to_array("TOWLINE");

#ifdef TOWLINE_BUNDLED_OPENSSL
// The host's openssl.cnf is written for the host's own OpenSSL. It may name options and providers
// that the wheel's copy lacks, and then every call of that copy would fail.
[[maybe_unused]] const int kOpenSslStarted =
    OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG, nullptr);
#endif

}  // namespace

Greeting Greeting::fresh() { return {kMagic, kWireVersion, random_value<decltype(nonce)>()}; }

bool Greeting::is_towline() const { return magic == kMagic; }

Mac sign(std::string_view key, std::string_view message) {
  Mac mac{};
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
           reinterpret_cast<const unsigned char*>(message.data()), message.size(), mac.data(),
           nullptr) == nullptr) {
    throw ResourceError("OpenSSL cannot compute HMAC-SHA-256");
  }
  return mac;
}

Proof Handshake::prove(HandshakeSide side, SessionId session, std::string_view token) const {
  return {session, sign(token, encode(side, *this, session))};
}

bool Handshake::verify(HandshakeSide side, const Proof& proof, std::string_view token) const {
  const Proof expected = prove(side, proof.session, token);
  return CRYPTO_memcmp(expected.mac.data(), proof.mac.data(), proof.mac.size()) == 0;
}

}  // namespace towline
