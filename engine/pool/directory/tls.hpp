#pragma once

#include <openssl/ssl.h>

#include <memory>
#include <string>

#include <towline/transport/io/client_socket.hpp>

namespace towline::pooling {

/// The paths of the PEM files for TLS. Each may be empty.
struct TlsFiles {
  /// If this is empty, the system's CAs are trusted.
  std::string cacert;
  std::string cert;
  /// If this is empty, the private key is read from `cert`.
  std::string key;
};

/// Throws InvalidArgumentError if one of the files cannot be used.
void check_tls_files(const TlsFiles& files);

/// The client's side of one TLS connection to etcd. `HttpClient` uses it on the thread that posts a
/// request, and only one thread may use it at a time.
///
/// OpenSSL works on buffers in memory, so all waiting is done by the socket, under its deadline. A
/// failure of TLS is thrown as a ConnectionError.
class TlsStream {
 public:
  /// Loads the files, shakes hands, and checks that the server's certificate is for `host`. The
  /// socket must outlive it.
  TlsStream(ClientSocket& socket, TlsFiles files, const std::string& host);

  void send(std::span<const std::byte> bytes);
  /// Blocks until at least one byte has come, and returns the number of bytes.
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
