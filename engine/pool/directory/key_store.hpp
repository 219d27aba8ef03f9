#pragma once

#include <optional>
#include <string>
#include <vector>

#include <towline/common/codec.hpp>
#include <towline/common/units.hpp>

namespace towline::pooling {

/// Ordered keys with transactions, leases and watches: as much of etcd as a directory needs.
/// Any thread may use one. Its waits heed the thread's InterruptScope.
class KeyStore {
 public:
  /// Counts the store's changes.
  using Revision = int64_t;
  enum class LeaseId : int64_t { kNone };

  /// The most guards, and the most changes, in one `write`.
  static constexpr size_t kMaxBatch = 128;

  enum class WhichKeys : uint8_t { kAll, kFirst, kLast };

  struct PrefixRange {
    std::string prefix;
    WhichKeys which = WhichKeys::kAll;
    /// With `kAll`, only the keys that have changed after this revision.
    Revision since = 0;
  };

  struct Item {
    std::string key;
    std::string value;
    /// That of its last change.
    Revision revision = 0;
  };

  struct Snapshot {
    Revision revision = 0;
    /// For each range, in order of key.
    Trailing<std::vector<Item>> ranges;
  };

  struct KeyCondition {
    std::string key;
    /// Zero for a key that must be absent.
    Revision revision = 0;
  };

  struct KeyChange {
    std::string key;
    /// The key goes when this does.
    LeaseId lease = LeaseId::kNone;
    /// With none, the key is deleted.
    std::optional<std::string> value = {};
  };

  virtual ~KeyStore() = default;

  /// Up to `kMaxBatch` ranges are read at one revision, and any others no earlier.
  virtual Snapshot read(const std::vector<PrefixRange>& ranges) = 0;

  /// Makes all the changes and gives their revision; or if a guard fails, makes none.
  /// Throws NotFoundError if a lease has lapsed.
  virtual std::optional<Revision> write(const std::vector<KeyCondition>& guards,
                                        const std::vector<KeyChange>& changes) = 0;

  /// It lapses soon after this process dies or freezes, or unless it is renewed.
  virtual LeaseId begin_lease() = 0;
  /// False if it has lapsed.
  virtual bool renew_lease(LeaseId lease) = 0;
  virtual void end_lease(LeaseId lease) = 0;

  /// Returns once a key under `prefix` has changed since `seen`, or after `timeout`, or sooner.
  virtual void await_change(const std::string& prefix, Revision seen, Duration timeout) = 0;
};

}  // namespace towline::pooling
