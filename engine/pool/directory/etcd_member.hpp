#pragma once

#include <towline/engine/pool/directory/etcd_address.hpp>
#include <towline/engine/pool/directory/etcd_reply.hpp>
#include <towline/engine/pool/directory/http.hpp>

namespace towline::pooling {

/// Talks to one member of etcd, and keeps this client logged in there. `EtcdCluster` has one for
/// each member. Any thread may use it, and blocks until the reply has come.
class EtcdMember {
 public:
  EtcdMember(Address address, std::optional<TlsFiles> tls, EtcdLogin login);

  const Address& address() const { return http_.server(); }

  /// Sends a request. It logs in first if it has no token, and again if the token is refused. The
  /// outcome is `kWrongMember` if the member cannot be reached. A request that has a `stream` is
  /// treated as a watch.
  EtcdReply ask(const HttpRequest& request);

 private:
  EtcdReply post(HttpRequest request, const std::string& token);
  std::optional<std::string> kept_token();
  void keep_token(std::optional<std::string> token);

  HttpClient http_;
  const EtcdLogin login_;
  std::mutex mutex_;
  /// The login token is absent before a login, and is empty if etcd has login turned off.
  std::optional<std::string> token_;
};

}  // namespace towline::pooling
