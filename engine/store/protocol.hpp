#pragma once

#include <towline/engine/base/pool_format.hpp>

// What a store's clients ask of a node. A request is `kFormat`, a StoreVerb, the store's name and
// the arguments. A hold keeps some blocks from being reused, until it ends or its connection does.

namespace towline::pooling {

inline constexpr std::string_view kStoreService = "pool-store";

/// Append only.
enum class StoreVerb : uint8_t {
  kOpen,     ///< The store now lasts at least as long as this connection.
  kReserve,  ///< For each value, its key, description and size -> a hold, and a Place for each.
  kCommit,   ///< A hold from Reserve. It ends, and its values replace those of their keys.
  kLookUp,   ///< Keys -> a hold, and for each its description and Place.
  kRelease,  ///< A hold.
  kErase,    ///< Keys.
  kAbandon,  ///< A hold that a write may yet reach. It ends once the grants have been revoked.
};

/// Where a value lies.
struct Place {
  /// Each connection has a grant of its own on each slab, so that it can be fenced alone.
  uint64_t grant = 0;
  uint64_t offset = 0;
};

inline std::string slab_grant_name(uint64_t grant) { return "slab@" + hex(grant); }

}  // namespace towline::pooling
