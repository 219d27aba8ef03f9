#pragma once

#include <set>

#include <towline/common/process.hpp>
#include <towline/engine/pool/directory/lease_keeper.hpp>
#include <towline/engine/pool/protocol/record.hpp>
#include <towline/transport/options.hpp>

namespace towline::pooling {

/// A pool's metadata: its nodes, its versions, and the pins that readers and publishers hold. It
/// runs the same transactions on any KeyStore, and docs/wire.md lists the keys.
///
/// Each pool client and each node owns one. In a client, Pool, Weights, VersionDraft and Mirrors
/// call it. In a node, PoolNode, NodeServer, ShareReconciler, Repairer and Drainer do. ShareLocator
/// calls it in both. Any thread may use it, and most calls block that thread until the store has
/// answered.
class Directory {
 public:
  using Revision = KeyStore::Revision;

  /// Owns a key that exists until this object is destroyed or its process's lease lapses. The
  /// directory must outlive it.
  class LeasedKey {
   public:
    LeasedKey(LeaseKeeper& keeper, std::string key, Revision revision)
        : keeper_(keeper), key_(std::move(key)), revision_(revision) {}
    LeasedKey(const LeasedKey&) = delete;
    LeasedKey& operator=(const LeasedKey&) = delete;
    ~LeasedKey() {
      if (!process_.inherited()) keeper_.release(key_);
    }

    /// Returns a condition that fails if the key has ever lapsed, even for a moment.
    KeyStore::KeyCondition unexpired() const { return {key_, revision_}; }

   private:
    LeaseKeeper& keeper_;
    std::string key_;
    Revision revision_;
    ProcessMark process_;
  };
  using LeasedKeyPtr = std::unique_ptr<const LeasedKey>;

  Directory(std::shared_ptr<KeyStore> store, const AgentOptions& options);

  /// The longest that one watch lasts.
  static constexpr Duration kLongestWatch = std::chrono::seconds(30);

  /// Returns the interval at which leases are renewed, and at which changes that no watch reports
  /// are polled for.
  static Duration period(const AgentOptions& options);

  /// Throws unless the store answers, and is empty or of a format that this build reads.
  void ping();
  /// Waits until the keys of every destroyed LeasedKey have been deleted.
  void flush() { keeper_.flush(); }
  /// Has this process's leased keys put back soon, if their lease has lapsed.
  void restore_leased_keys() { keeper_.check(); }
  /// Gives up every leased key, and makes any `pin_next` throw.
  void close() {
    closed_ = true;
    keeper_.close();
  }

  /// Makes the node a member until `close`. Throws MismatchError, and writes nothing, if the store
  /// is of a later format, or nodes of an earlier one still use it.
  void register_node(const NodeRecord& node);
  /// Queues a new value for the node's record, and does not wait for the write.
  void update_node(const NodeRecord& node);
  std::vector<NodeRecord> nodes();

  /// Pins a draft, which is a version that is still being written, so that nodes do not free it.
  LeasedKeyPtr pin_draft(ContentId content);
  /// Makes the draft its name's newest version, numbered above `floor`, and returns the number. All
  /// but the `keep` newest versions are removed. Throws if `pin` has ever lapsed, since nodes may
  /// then have freed the draft.
  uint64_t commit(VersionRecord draft, const LeasedKey& pin, uint64_t floor = 0,
                  std::optional<uint64_t> keep = std::nullopt);

  /// The content that a version number stood for when a client saw it.
  struct SeenVersion {
    ContentId content{};
    /// The directory's epoch at that time.
    Epoch epoch = Epoch::kNone;
  };
  struct PinnedRecord {
    VersionRecord record;
    SeenVersion seen;
    LeasedKeyPtr pin;
  };
  /// Pins `version`, or the newest version if that is 0. Throws NotFoundError.
  PinnedRecord pin(const std::string& name, uint64_t version);
  /// Pins the newest version once it can be read, and is numbered above `after` or is newer than
  /// what was `seen` under that number. It waits through a short outage of the store. Throws
  /// TimeoutError.
  PinnedRecord pin_next(const std::string& name, uint64_t after, std::optional<SeenVersion> seen,
                        std::optional<Duration> timeout);
  /// Returns every version or draft that some process has pinned.
  std::set<ContentId> pinned();
  bool has_pins();

  /// Returns the records of `name` in order of number, or with no `name` all records.
  std::vector<VersionRecord> records(const std::optional<std::string>& name = std::nullopt);
  /// Returns the record that lists this content now, if there is one.
  std::optional<VersionRecord> find(const std::string& name, ContentId content);
  std::vector<VersionInfo> list();
  /// Returns the versions of `name` with their pin counts. Throws NotFoundError if it has none.
  std::vector<VersionStatus> status(const std::string& name);
  /// Removes `version`, or every version of `name` if that is 0. Throws NotFoundError.
  std::vector<VersionInfo> remove(const std::string& name, uint64_t version);

  /// Adds a reader to a swarm, which is the set of readers that fan the same bytes out to each
  /// other. Returns the adverts of the earlier readers, earliest first, and the new reader's key.
  /// Both are empty if the store cannot be reached.
  std::pair<std::vector<std::string>, LeasedKeyPtr> join_swarm(const std::string& swarm,
                                                               std::string advert);

  /// Returns the store, for `Listings` to run its own transactions on.
  KeyStore& store() const { return *store_; }

 private:
  /// A version's key, if it exists, with the store's epoch and revision when the search began.
  struct VersionLookup {
    std::optional<KeyStore::Item> item;
    Epoch epoch;
    Revision revision;
  };

  LeasedKeyPtr put_leased(const std::string& folder,
                          const std::vector<KeyStore::KeyCondition>& guards = {},
                          OnLeaseExpiry on_expiry = OnLeaseExpiry::kRestore);
  VersionLookup look_up(const std::string& name, uint64_t version);
  /// Pins the version, or returns nothing if its record has changed since it was read.
  std::optional<PinnedRecord> try_pin(const KeyStore::Item& version, Epoch epoch);
  std::vector<KeyStore::Item> read(KeyStore::PrefixRange range);
  /// Removes these versions, whose keys begin with `prefix`.
  void unlist(const std::string& prefix, std::vector<KeyStore::Item> versions);
  [[noreturn]] void throw_missing(const std::string& name, uint64_t version);

  const std::shared_ptr<KeyStore> store_;
  const Duration period_;
  const Duration longest_outage_;
  std::atomic<bool> closed_ = false;
  LeaseKeeper keeper_;
};

}  // namespace towline::pooling
