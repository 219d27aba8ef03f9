#pragma once

#include <memory>

#include <towline/engine/pool/directory/key_store.hpp>
#include <towline/transport/address.hpp>
#include <towline/transport/options.hpp>

namespace towline::pooling {

/// "etcd://host:2379,other:2379/folder". Pools in different folders share nothing.
struct EtcdAddress {
  static constexpr std::string_view kScheme = "etcd://";

  /// Throws InvalidArgumentError.
  static EtcdAddress parse(std::string_view spelled);

  std::vector<Address> members;
  std::string folder;
};

/// The store in etcd, through its JSON gateway. Leases last for `peer_timeout`, and a request that
/// one member does not answer within a quarter of that goes to the next.
std::unique_ptr<KeyStore> open_etcd(EtcdAddress address, const AgentOptions& options);

}  // namespace towline::pooling
