#pragma once

#include <set>

#include <towline/common/process.hpp>
#include <towline/engine/pool/directory/lease_keeper.hpp>
#include <towline/engine/pool/protocol/record.hpp>
#include <towline/transport/options.hpp>

namespace towline::pooling {

/// Who is in a pool, what they hold and who uses it: the same keys and transactions on any store.
/// docs/wire.md lists the keys. Any thread may use it.
class Directory {
 public:
  using Revision = KeyStore::Revision;

  /// A key that stands while this lives, and the process does. The directory must outlive it.
  class LeasedKey {
   public:
    LeasedKey(LeaseKeeper& keeper, std::string key, Revision revision)
        : keeper_(keeper), key_(std::move(key)), revision_(revision) {}
    LeasedKey(const LeasedKey&) = delete;
    LeasedKey& operator=(const LeasedKey&) = delete;
    ~LeasedKey() {
      if (!process_.inherited()) keeper_.release(key_);
    }

    /// Holds unless the key has lapsed, even for a moment.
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

  /// How soon a lapse or a change is noticed, where nothing tells of it.
  static Duration period(const AgentOptions& options);

  /// Throws unless the store answers, and is empty or of a format that this build reads.
  void ping();
  /// Waits until the claims that were dropped are gone.
  void flush() { keeper_.flush(); }
  /// Has the claims put back soon, if they have lapsed.
  void restore_claims() { keeper_.check(); }
  /// Gives up every claim, and ends `pin_next`.
  void close() {
    closed_ = true;
    keeper_.close();
  }

  /// The node is a member until `close`. Throws MismatchError, and writes nothing, if the store is
  /// of a later format, or nodes of an earlier one still use it.
  void register_node(const NodeRecord& node);
  /// It does not wait.
  void update_node(const NodeRecord& node);
  std::vector<NodeRecord> nodes();

  /// Keeps nodes from freeing a draft.
  LeasedKeyPtr pin_draft(ContentId content);
  /// Makes the draft its name's newest version, numbered above `floor`, and gives the number. All
  /// but the `keep` newest are removed. Throws if `pin` has ever lapsed, since nodes may then have
  /// freed the draft.
  uint64_t commit(VersionRecord draft, const LeasedKey& pin, uint64_t floor = 0,
                  std::optional<uint64_t> keep = std::nullopt);

  /// What a number meant when a client saw it.
  struct SeenVersion {
    ContentId content{};
    /// The directory's, at that time.
    Epoch epoch = Epoch::kNone;
  };
  struct PinnedRecord {
    VersionRecord record;
    SeenVersion sighting;
    LeasedKeyPtr pin;
  };
  /// A `version` of 0 is the newest. Throws NotFoundError.
  PinnedRecord pin(const std::string& name, uint64_t version);
  /// Waits until the newest version can be read, and is above `after` or newer than what was `seen`
  /// under that number. It waits through a short outage of the store. Throws TimeoutError.
  PinnedRecord pin_next(const std::string& name, uint64_t after, std::optional<SeenVersion> seen,
                        std::optional<Duration> timeout);
  /// Every version or draft that some process has pinned.
  std::set<ContentId> pinned();
  bool has_pins();

  /// The name's records by number, or everyone's.
  std::vector<VersionRecord> records(const std::optional<std::string>& name = std::nullopt);
  /// The record that lists this content now, if one does.
  std::optional<VersionRecord> find(const std::string& name, ContentId content);
  std::vector<VersionInfo> list();
  /// Throws NotFoundError.
  std::vector<VersionStatus> status(const std::string& name);
  /// A `version` of 0 is all of them. Throws NotFoundError.
  std::vector<VersionInfo> remove(const std::string& name, uint64_t version);

  /// Adds a reader to a swarm, and gives the adverts of those before it, earliest first.
  /// Where the store cannot be reached, there are none.
  std::pair<std::vector<std::string>, LeasedKeyPtr> join_swarm(const std::string& swarm,
                                                               std::string advert);

  /// For a Listings.
  KeyStore& store() const { return *store_; }

 private:
  /// A version's key, if it has one, and the store when the search began.
  struct VersionLookup {
    std::optional<KeyStore::Item> item;
    Epoch epoch;
    Revision revision;
  };

  LeasedKeyPtr put_leased(const std::string& folder,
                          const std::vector<KeyStore::KeyCondition>& guards = {},
                          OnLeaseExpiry on_expiry = OnLeaseExpiry::kRestore);
  VersionLookup look_up(const std::string& name, uint64_t version);
  /// Nothing if the version has changed since it was read.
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
