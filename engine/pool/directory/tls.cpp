#include <openssl/err.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include <towline/common/error.hpp>
#include <towline/common/file.hpp>
#include <towline/engine/pool/directory/tls.hpp>

namespace towline::pooling {
namespace {

struct OpenSslError {
  int reason = 0;
  std::string words;
};

/// Empties the thread's queue of errors, and returns the first, which is the nearest to the cause.
OpenSslError take_openssl_error() {
  const auto error = ::ERR_get_error();
  ::ERR_clear_error();
  const char* words = ::ERR_reason_error_string(error);
  return {ERR_GET_REASON(error), words != nullptr ? words : "no reason was given"};
}

template <class Object>
Object* allocated(Object* object) {
  if (object == nullptr) throw ResourceError("cannot begin TLS: ", take_openssl_error().words);
  return object;
}

/// Checks that the file opens, because OpenSSL does not say plainly why it cannot open one.
void check_readable(std::string_view setting, const std::string& path) try {
  if (!path.empty()) const InputFile file(path);
} catch (const Error& error) {
  throw InvalidArgumentError("etcd's `", setting, "`: ", error.what());
}

void load_own_certificate(SSL_CTX* context, const TlsFiles& files) {
  // OpenSSL's own callback would ask for a pass phrase at the terminal.
  bool is_encrypted = false;
  ::SSL_CTX_set_default_passwd_cb_userdata(context, &is_encrypted);
  ::SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void* asked) {
    *static_cast<bool*>(asked) = true;
    return -1;
  });
  const std::string& key = files.key.empty() ? files.cert : files.key;
  if (::SSL_CTX_use_PrivateKey_file(context, key.c_str(), SSL_FILETYPE_PEM) != 1) {
    ::ERR_clear_error();
    if (is_encrypted) {
      throw InvalidArgumentError("etcd's `key`: ", quote(key),
                                 " is encrypted (decrypt it with `openssl pkey`)");
    }
    throw InvalidArgumentError("etcd's `key`: ", quote(key),
                               " holds no private key in PEM (give `key` a file that does)");
  }
  if (::SSL_CTX_use_certificate_chain_file(context, files.cert.c_str()) != 1) {
    throw InvalidArgumentError("etcd's `cert`: ", quote(files.cert),
                               " holds no usable certificate in PEM: ", take_openssl_error().words);
  }
  if (::SSL_CTX_check_private_key(context) != 1) {
    ::ERR_clear_error();
    throw InvalidArgumentError("etcd's `key`: ", quote(key),
                               " is not the key of the certificate in ", quote(files.cert));
  }
  ::SSL_CTX_set_default_passwd_cb_userdata(context, nullptr);
}

std::shared_ptr<SSL_CTX> load_context(const TlsFiles& files) {
  check_readable("cacert", files.cacert);
  check_readable("cert", files.cert);
  check_readable("key", files.key);
  ::ERR_clear_error();
  std::shared_ptr<SSL_CTX> context(allocated(::SSL_CTX_new(::TLS_client_method())), ::SSL_CTX_free);
  SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION);
  ::SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER, nullptr);
  // As in etcdctl, a trusted CA need not be a root.
  ::X509_VERIFY_PARAM_set_flags(::SSL_CTX_get0_param(context.get()), X509_V_FLAG_PARTIAL_CHAIN);
  if (files.cacert.empty()) {
    ::SSL_CTX_set_default_verify_paths(context.get());
  } else if (::SSL_CTX_load_verify_locations(context.get(), files.cacert.c_str(), nullptr) != 1) {
    throw InvalidArgumentError("etcd's `cacert`: ", quote(files.cacert),
                               " holds no usable certificate in PEM: ", take_openssl_error().words);
  }
  if (!files.cert.empty()) load_own_certificate(context.get(), files);
  return context;
}

/// Returns whether `reason` is one of the alerts by which a server refuses a client's certificate.
bool is_certificate_alert(int reason) {
  constexpr std::array kAlerts{SSL_AD_BAD_CERTIFICATE,        SSL_AD_CERTIFICATE_EXPIRED,
                               SSL_AD_CERTIFICATE_REQUIRED,   SSL_AD_CERTIFICATE_REVOKED,
                               SSL_AD_CERTIFICATE_UNKNOWN,    SSL_AD_UNKNOWN_CA,
                               SSL_AD_UNSUPPORTED_CERTIFICATE};
  return std::ranges::count(kAlerts, reason - SSL_AD_REASON_OFFSET) > 0;
}

}  // namespace

void check_tls_files(const TlsFiles& files) { load_context(files); }

template <class Step>
void TlsStream::drive(Step step) {
  while (true) {
    ::ERR_clear_error();
    const int outcome = ::SSL_get_error(session_.get(), step());
    if (outcome == SSL_ERROR_NONE) return;
    if (outcome == SSL_ERROR_ZERO_RETURN) throw ConnectionError("it hung up");
    if (outcome != SSL_ERROR_WANT_READ) fail();
    flush();
    std::array<std::byte, 32 * kKiB> input;
    const size_t size = socket_.receive_some(input);
    if (::BIO_write(::SSL_get_rbio(session_.get()), input.data(), static_cast<int>(size)) <= 0) {
      throw ResourceError("out of memory");
    }
  }
}

TlsStream::TlsStream(ClientSocket& socket, TlsFiles files, const std::string& host)
    : socket_(socket),
      files_(std::move(files)),
      host_(host.substr(0, host.find('%'))),  // An IPv6 address's zone is in no certificate.
      session_(allocated(::SSL_new(load_context(files_).get())), ::SSL_free) {
  SSL* session = session_.get();
  ::SSL_set0_rbio(session, allocated(::BIO_new(::BIO_s_mem())));
  ::SSL_set0_wbio(session, allocated(::BIO_new(::BIO_s_mem())));
  if (::X509_VERIFY_PARAM_set1_ip_asc(::SSL_get0_param(session), host_.c_str()) != 1) {
    // OpenSSL takes an empty name for any name, and one with a leading dot for a whole domain.
    if (host_.empty() || host_.starts_with('.') || ::SSL_set1_host(session, host_.c_str()) != 1 ||
        SSL_set_tlsext_host_name(session, host_.c_str()) != 1) {
      throw ConnectionError("no certificate can be for ", quote(host_));
    }
  }
  try {
    drive([&] { return ::SSL_connect(session); });
  } catch (const ConnectionError& error) {
    if (::SSL_get_state(session) != TLS_ST_CW_CLNT_HELLO) throw;
    throw ConnectionError("it did not answer TLS's greeting: ", error.what(),
                          " (if it speaks plain HTTP, write etcd://)");
  }
}

void TlsStream::send(std::span<const std::byte> bytes) {
  size_t written = 0;
  drive([&] { return ::SSL_write_ex(session_.get(), bytes.data(), bytes.size(), &written); });
  try {
    flush();
  } catch (const ConnectionError&) {
    // In TLS 1.3 a server refuses a certificate after the client has finished its handshake. The
    // alert that says so may be waiting to be read.
    std::array<std::byte, 1> unwanted;
    receive_some(unwanted);
    throw;
  }
}

size_t TlsStream::receive_some(std::span<std::byte> into) {
  size_t size = 0;
  drive([&] { return ::SSL_read_ex(session_.get(), into.data(), into.size(), &size); });
  return size;
}

void TlsStream::flush() {
  BIO* output = ::SSL_get_wbio(session_.get());
  std::vector<std::byte> bytes(::BIO_ctrl_pending(output));
  size_t size = 0;
  if (::BIO_read_ex(output, bytes.data(), bytes.size(), &size) == 1) socket_.send(bytes);
}

void TlsStream::fail() const {
  const OpenSslError error = take_openssl_error();
  const auto verdict = ::SSL_get_verify_result(session_.get());
  const char* flaw = ::X509_verify_cert_error_string(verdict);
  if (verdict == X509_V_ERR_HOSTNAME_MISMATCH || verdict == X509_V_ERR_IP_ADDRESS_MISMATCH) {
    throw ConnectionError("its certificate is not for ", quote(host_),
                          " (name the member as the certificate's subjectAltName does)");
  }
  if (verdict == X509_V_ERR_CERT_HAS_EXPIRED || verdict == X509_V_ERR_CERT_NOT_YET_VALID) {
    throw ConnectionError("its certificate or its CA's is not valid now: ", flaw,
                          " (renew it, or set this machine's clock)");
  }
  if (verdict != X509_V_OK) {
    throw ConnectionError("its certificate is not trusted by ",
                          files_.cacert.empty() ? "the system's CAs" : quote(files_.cacert), ": ",
                          flaw, " (give `cacert` the CA that signed it)");
  }
  if (!is_certificate_alert(error.reason)) throw ConnectionError("TLS failed: ", error.words);
  if (files_.cert.empty()) {
    throw ConnectionError("it wants a client certificate (give `cert` and `key`)");
  }
  throw ConnectionError("it refused the client certificate in ", quote(files_.cert), ": ",
                        error.words,
                        " (use a current one for clients, from a CA in etcd's --trusted-ca-file)");
}

}  // namespace towline::pooling
