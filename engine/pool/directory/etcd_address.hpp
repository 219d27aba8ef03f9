#pragma once

#include <optional>
#include <vector>

#include <towline/engine/pool/directory/tls.hpp>
#include <towline/transport/io/address.hpp>

namespace towline::pooling {

struct EtcdLogin {
  /// Empty if there is to be no login.
  std::string user;
  /// It is read at each login, so that a new password is picked up.
  std::string password_file;
};

/// "etcd://host:2379,other:2379/folder?user=NAME&password_file=PATH". With "etcd+https://" it also
/// takes `cacert`, `cert` and `key`. Pools in different folders share nothing.
struct EtcdAddress {
  static constexpr std::string_view kScheme = "etcd://";
  static constexpr std::string_view kTlsScheme = "etcd+https://";

  static bool has_scheme(std::string_view written);

  /// Throws InvalidArgumentError. It opens no file.
  static EtcdAddress parse(std::string_view written);

  std::vector<Address> members;
  /// What every key begins with.
  std::string folder;
  /// With none, requests go in plain HTTP.
  std::optional<TlsFiles> tls;
  EtcdLogin login;
};

}  // namespace towline::pooling
