#pragma once

#include <towline/engine/pool/directory/etcd_address.hpp>
#include <towline/engine/pool/directory/etcd_reply.hpp>
#include <towline/engine/pool/directory/http.hpp>

namespace towline::pooling {

/// One member of etcd, and this client's login there. Any thread may use it.
class EtcdMember {
 public:
  EtcdMember(Address address, std::optional<TlsFiles> tls, EtcdLogin login);

  const Address& address() const { return http_.server(); }

  /// Logs in first where that is needed, and again if the token is refused. A member that cannot
  /// be reached gives a reply of `kWrongMember`. A request with a stream is taken for a watch.
  EtcdReply ask(const HttpRequest& request);

 private:
  EtcdReply post(HttpRequest request, const std::string& token);
  std::optional<std::string> kept_token();
  void keep_token(std::optional<std::string> token);

  HttpClient http_;
  const EtcdLogin login_;
  std::mutex mutex_;
  /// There is none before a login. It is empty if etcd has login turned off.
  std::optional<std::string> token_;
};

}  // namespace towline::pooling
