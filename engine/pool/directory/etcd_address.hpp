#pragma once

#include <optional>
#include <vector>

#include <towline/engine/pool/directory/tls.hpp>
#include <towline/transport/io/address.hpp>

namespace towline::pooling {

struct EtcdLogin {
  /// The user is empty if the client does not log in.
  std::string user;
  /// The file is read at each login, so that a new password is picked up.
  std::string password_file;
};

/// The parsed address of a pool whose directory is in etcd. `PoolAddress` makes one for
/// `open_etcd`. It is plain data, which any thread may read.
///
/// The written form is "etcd://host:2379,other:2379/folder?user=NAME&password_file=PATH". With
/// "etcd+https://" it also takes `cacert`, `cert` and `key`. Pools in different folders share
/// nothing.
struct EtcdAddress {
  static constexpr std::string_view kScheme = "etcd://";
  static constexpr std::string_view kTlsScheme = "etcd+https://";

  static bool has_scheme(std::string_view written);

  /// Parses an address without opening any file. Throws InvalidArgumentError.
  static EtcdAddress parse(std::string_view written);

  std::vector<Address> members;
  /// The prefix of all of the pool's keys in etcd.
  std::string folder;
  /// If this is absent, requests go in plain HTTP.
  std::optional<TlsFiles> tls;
  EtcdLogin login;
};

}  // namespace towline::pooling
