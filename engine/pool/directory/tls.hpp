#pragma once

#include <openssl/ssl.h>

#include <memory>
#include <string>

#include <towline/transport/io/client_socket.hpp>

namespace towline::pooling {

/// Paths of PEM files. Each may be empty.
struct TlsFiles {
  /// With none, the system's CAs are trusted.
  std::string cacert;
  std::string cert;
  /// With none, the key is in `cert`.
  std::string key;
};

/// Throws InvalidArgumentError if one of the files cannot be used.
void check_tls_files(const TlsFiles& files);

/// The client's side of TLS. OpenSSL works on buffers in memory, so every wait is the socket's,
/// under its deadline. Failures of TLS are ConnectionErrors. One thread at a time.
class TlsStream {
 public:
  /// Loads the files, shakes hands, and checks that the server's certificate is for `host`. The
  /// socket must outlive it.
  TlsStream(ClientSocket& socket, TlsFiles files, const std::string& host);

  void send(std::span<const std::byte> bytes);
  /// Returns how many came: at least one.
  size_t receive_some(std::span<std::byte> into);

 private:
  /// Calls `step`, which is one of OpenSSL's calls, until it has had the input that it needs.
  template <class Step>
  void drive(Step step);
  void flush();
  [[noreturn]] void fail() const;

  ClientSocket& socket_;
  const TlsFiles files_;
  const std::string host_;
  const std::unique_ptr<SSL, decltype(&::SSL_free)> session_;
};

}  // namespace towline::pooling
