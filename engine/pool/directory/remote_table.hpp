#pragma once

#include <towline/engine/base/peer_cache.hpp>
#include <towline/engine/base/pool_format.hpp>
#include <towline/engine/pool/directory/key_table.hpp>
#include <towline/transport/rpc/interface.hpp>

// This file lets other processes use a node's KeyTable. Clients and joining nodes send these
// requests from any thread, and the node answers them on its agent's worker threads. A lease lasts
// as long as the connection that began it, so that connection's heartbeats renew it.

namespace towline::pooling {

inline constexpr std::string_view kTableService = "pool";

struct ReadKeys {
  using Reply = KeyStore::Snapshot;
  Trailing<KeyStore::PrefixRange> ranges;
};

/// The reply is the write's revision, or 0 if a guard failed.
struct WriteKeys {
  using Reply = KeyStore::Revision;
  std::vector<KeyStore::KeyCondition> guards;
  Trailing<KeyStore::KeyChange> changes;
};

struct BeginKeyLease {
  using Reply = KeyStore::LeaseId;
};

struct EndKeyLease {
  using Reply = rpc::NoReply;
  KeyStore::LeaseId lease;
};

/// The reply comes once a key under `prefix` has changed since the revision `seen`.
struct WatchKeys {
  using Reply = rpc::NoReply;
  std::string prefix;
  KeyStore::Revision seen;
};

using TableApi =
    rpc::Interface<FormatHeader, ReadKeys, WriteKeys, BeginKeyLease, EndKeyLease, WatchKeys>;

/// Makes the node's service for one client. `table` must outlive the service. A client with the
/// readers' token may write only pins and adverts.
std::unique_ptr<Service> make_table_service(KeyTable& table, bool for_reader);

/// Returns a store that calls the table on the home node of `peers`. `peers` must outlive the
/// store.
std::unique_ptr<KeyStore> open_remote_table(PeerCache& peers);

}  // namespace towline::pooling
