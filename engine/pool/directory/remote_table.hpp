#pragma once

#include <towline/engine/base/peer_cache.hpp>
#include <towline/engine/base/pool_format.hpp>
#include <towline/engine/pool/directory/key_table.hpp>
#include <towline/transport/rpc/interface.hpp>

// A KeyTable over `Peer::call`. A lease lasts as long as the connection that began it, whose
// heartbeats renew it.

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

/// One client's end at the node. `table` must outlive it. A client with the readers' token may
/// write only pins and adverts.
std::unique_ptr<Service> make_table_service(KeyTable& table, bool for_reader);

/// The table at the peers's home. `peers` must outlive it.
std::unique_ptr<KeyStore> open_remote_table(PeerCache& peers);

}  // namespace towline::pooling
