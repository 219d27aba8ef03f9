#pragma once

#include <towline/engine/base/pool_format.hpp>
#include <towline/transport/rpc/interface.hpp>

// These are the requests that a store's client sends to a node. `Store` sends them on its caller's
// thread, and `StoreService` answers them on a worker thread. docs/wire.md gives their bytes.
//
// Each request starts with the store's name. A *hold* keeps some values' blocks from being reused
// while the client transfers them. It lasts until the client ends it, or disconnects.

namespace towline::pooling {

/// Where a value's bytes lie on its node.
struct ValueLocation {
  /// Each connection has its own grant on each slab, so that it can be fenced alone.
  uint64_t grant = 0;
  uint64_t offset = 0;
};

inline std::string slab_grant_name(uint64_t grant) { return "slab@" + hex(grant); }

/// What a client needs to rebuild a tensor. The node keeps it encoded, and never reads it.
struct ValueDescription {
  uint8_t tag = 0;
  uint8_t dtype = 0;
  Trailing<int64_t> shape;
};

struct NewValue {
  std::string_view key;
  std::string description;
  uint64_t size = 0;
};

struct FoundValue {
  std::string_view description;
  ValueLocation location;
};

/// A reply that starts a hold. It has one item for each of the request's keys, in their order.
template <class Item>
struct HoldReply {
  uint64_t hold = 0;
  Trailing<Item> items;
};

/// Makes the store last at least as long as this connection.
struct OpenStore {
  using Reply = rpc::NoReply;
  std::string_view store;
};

/// Allocates a block for each value, for the client to write to.
struct ReserveValues {
  using Reply = HoldReply<ValueLocation>;
  std::string_view store;
  Trailing<NewValue> values = {};
};

/// Finds the keys' values, for the client to read. Fails with NotFoundError if a key has none.
struct LookUpValues {
  using Reply = HoldReply<FoundValue>;
  std::string_view store;
  Trailing<std::string_view> keys = {};
};

struct EraseValues {
  using Reply = rpc::NoReply;
  std::string_view store;
  Trailing<std::string_view> keys = {};
};

enum class HoldOutcome : uint8_t {
  kCommit,   ///< The reserved values replace those of their keys.
  kRelease,  ///< The hold just ends.
  kAbandon,  ///< A write may still land, so the hold ends only once the grants have been revoked.
};

/// Ends a hold. Each outcome is a request of its own on the wire.
template <HoldOutcome>
struct EndHold {
  using Reply = rpc::NoReply;
  std::string_view store;
  uint64_t hold = 0;
};

using StoreApi =
    rpc::Interface<FormatHeader, OpenStore, ReserveValues, EndHold<HoldOutcome::kCommit>,
                   LookUpValues, EndHold<HoldOutcome::kRelease>, EraseValues,
                   EndHold<HoldOutcome::kAbandon>>;
inline constexpr std::string_view kStoreService = "pool-store";
inline constexpr StoreApi kStoreApi(kStoreService);

}  // namespace towline::pooling
