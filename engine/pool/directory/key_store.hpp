#pragma once

#include <optional>
#include <string>
#include <vector>

#include <towline/common/codec.hpp>
#include <towline/common/units.hpp>

namespace towline::pooling {

/// An ordered key-value store with transactions, leases and watches, which is as much of etcd as a
/// directory needs. `Directory`, `Listings` and `LeaseKeeper` call it. It is implemented by
/// `KeyTable` in this process, by `open_remote_table` on another node, and by `open_etcd`.
///
/// Any thread may use one. Calls block, and heed the thread's InterruptScope.
class KeyStore {
 public:
  /// A revision counts the store's changes.
  using Revision = int64_t;
  enum class LeaseId : int64_t { kNone };

  /// The most guards, and the most changes, in one `write`.
  static constexpr size_t kMaxBatch = 128;

  enum class WhichKeys : uint8_t { kAll, kFirst, kLast };

  struct PrefixRange {
    std::string prefix;
    WhichKeys which = WhichKeys::kAll;
    /// With `kAll`, only the keys that have changed after this revision are read.
    Revision since = 0;
  };

  struct Item {
    std::string key;
    std::string value;
    /// The revision of the key's last change.
    Revision revision = 0;
  };

  struct Snapshot {
    Revision revision = 0;
    /// The items of each range that was asked for, sorted by key.
    Trailing<std::vector<Item>> ranges;
  };

  /// A guard on a write: the key's last change must have this revision.
  struct KeyCondition {
    std::string key;
    /// A revision of 0 means that the key must be absent.
    Revision revision = 0;
  };

  struct KeyChange {
    std::string key;
    /// The key is deleted when this lease ends.
    LeaseId lease = LeaseId::kNone;
    /// If the value is absent, the key is deleted.
    std::optional<std::string> value = {};
  };

  virtual ~KeyStore() = default;

  /// Reads the first `kMaxBatch` ranges at one revision, and any others at that one or a later.
  virtual Snapshot read(const std::vector<PrefixRange>& ranges) = 0;

  /// Makes all the changes and returns their revision. If a guard fails, it makes none and returns
  /// nothing. Throws NotFoundError if a lease has lapsed.
  virtual std::optional<Revision> write(const std::vector<KeyCondition>& guards,
                                        const std::vector<KeyChange>& changes) = 0;

  /// Begins a lease. The lease lapses if it is not renewed, and so soon after this process dies or
  /// freezes.
  virtual LeaseId begin_lease() = 0;
  /// Returns false if the lease has already lapsed.
  virtual bool renew_lease(LeaseId lease) = 0;
  virtual void end_lease(LeaseId lease) = 0;

  /// Blocks until a key under `prefix` has changed since `seen` or `timeout` has passed, though it
  /// may return early.
  virtual void await_change(const std::string& prefix, Revision seen, Duration timeout) = 0;
};

}  // namespace towline::pooling
