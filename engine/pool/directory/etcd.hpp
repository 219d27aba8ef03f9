#pragma once

#include <memory>

#include <towline/engine/pool/directory/etcd_address.hpp>
#include <towline/engine/pool/directory/key_store.hpp>
#include <towline/transport/options.hpp>

namespace towline::pooling {

/// The store in etcd, through its JSON gateway. Leases last for `peer_timeout`, and a request that
/// one member does not answer within a quarter of that goes to the next. Throws
/// InvalidArgumentError if a file for TLS cannot be used.
std::unique_ptr<KeyStore> open_etcd(const EtcdAddress& address, const AgentOptions& options);

}  // namespace towline::pooling
