#pragma once

#include <towline/engine/base/peer_cache.hpp>
#include <towline/engine/pool/directory/key_table.hpp>

// A KeyTable over `Peer::call`. A lease lasts as long as the connection that began it, whose
// heartbeats renew it.

namespace towline::pooling {

inline constexpr std::string_view kTableService = "pool";

/// One client's end at the node. `table` must outlive it. A client with the readers' token may
/// write only pins and adverts.
std::unique_ptr<Service> make_table_service(KeyTable& table, bool for_reader);

/// The table at the roster's home. `roster` must outlive it.
std::unique_ptr<KeyStore> open_remote_table(PeerCache& roster);

}  // namespace towline::pooling
