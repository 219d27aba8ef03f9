#pragma once

#include <memory>

#include <towline/engine/pool/directory/etcd_address.hpp>
#include <towline/engine/pool/directory/key_store.hpp>
#include <towline/transport/options.hpp>

namespace towline::pooling {

/// Returns a KeyStore that talks to etcd's JSON gateway. `PoolAddress::open` calls this, and any
/// thread may use the store. Leases last for `peer_timeout`, and a request that one member does not
/// answer within a quarter of that goes to the next. Throws InvalidArgumentError if a TLS file
/// cannot be used.
std::unique_ptr<KeyStore> open_etcd(const EtcdAddress& address, const AgentOptions& options);

}  // namespace towline::pooling
