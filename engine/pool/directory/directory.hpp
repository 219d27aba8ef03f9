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
  class Claim {
   public:
    Claim(LeaseKeeper& keeper, std::string key, Revision revision)
        : keeper_(keeper), key_(std::move(key)), revision_(revision) {}
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim() {
      if (!process_.inherited()) keeper_.release(key_);
    }

    /// Holds unless the key has lapsed, even for a moment.
    KeyStore::Guard unbroken() const { return {key_, revision_}; }

   private:
    LeaseKeeper& keeper_;
    std::string key_;
    Revision revision_;
    ProcessMark process_;
  };
  using ClaimPtr = std::unique_ptr<const Claim>;

  Directory(std::shared_ptr<KeyStore> store, const AgentOptions& options);

  /// How soon a lapse or a change is noticed, where nothing tells of it.
  static Duration period(const AgentOptions& options);

  /// Throws unless the store answers, and is empty or of this build's format.
  void ping();
  /// Waits until the claims that were dropped are gone.
  void flush() { keeper_.flush(); }
  /// Gives up every claim, and ends `pin_next`.
  void close() {
    closed_ = true;
    keeper_.close();
  }

  /// Throws MismatchError, and writes nothing, if the store is of another format.
  ClaimPtr register_node(const NodeRecord& node);
  std::vector<NodeRecord> nodes();

  /// Keeps nodes from freeing a draft.
  ClaimPtr pin_draft(ContentId content);
  /// Makes the draft its name's newest version, numbered above `floor`, and gives the number.
  /// Throws if `pin` has ever lapsed, since nodes may then have freed it.
  uint64_t commit(Record draft, const Claim& pin, uint64_t floor = 0);

  using Pinned = std::pair<Record, ClaimPtr>;
  /// A `version` of 0 is the newest. Throws NotFoundError.
  Pinned pin(const std::string& name, uint64_t version);
  /// Waits for a version above `after`, and through a short outage of the store. Throws
  /// TimeoutError.
  Pinned pin_next(const std::string& name, uint64_t after, std::optional<Duration> timeout);

  std::vector<VersionInfo> list();
  /// Throws NotFoundError.
  std::vector<VersionStatus> status(const std::string& name);
  /// A `version` of 0 is all of them. Throws NotFoundError.
  std::vector<VersionInfo> remove(const std::string& name, uint64_t version);
  /// Removes all but the newest `count`.
  void retain(const std::string& name, uint64_t count);

  /// What a node needs to know of what it holds.
  struct Census {
    struct Use {
      bool wanted = false;
      /// The version that it is listed as, or 0.
      uint64_t number = 0;
    };

    /// Differs after the store has lost its keys.
    std::string epoch;
    std::vector<Use> uses;
  };
  Census census(const std::vector<ContentId>& contents);
  /// Every version or draft that some process has pinned.
  std::set<ContentId> pinned();
  /// Returns when a version has come or gone since the revision that the last call gave.
  Revision await_listing(Revision seen);
  /// Lists again a version that the store has lost, unless another holder has. False if the name
  /// has been published since with a number that is no higher.
  bool announce(const Record& record);

  /// Adds a reader to a swarm, and gives the adverts of those before it, earliest first.
  /// Where the store cannot be reached, there are none.
  std::pair<std::vector<std::string>, ClaimPtr> join_swarm(const std::string& swarm,
                                                           std::string advert);

 private:
  ClaimPtr claim(const std::string& folder, std::string value,
                 const std::vector<KeyStore::Guard>& guards = {},
                 LeaseKeeper::AfterLapse after_lapse = LeaseKeeper::AfterLapse::kRestore);
  /// Nothing if the version has been removed since it was read.
  std::optional<Pinned> try_pin(const KeyStore::Item& version);
  std::vector<KeyStore::Item> read(KeyStore::Range range);
  std::vector<VersionInfo> unlist(std::span<const KeyStore::Item> versions);
  [[noreturn]] void throw_missing(const std::string& name, uint64_t version);

  const std::shared_ptr<KeyStore> store_;
  const Duration period_;
  const Duration longest_outage_;
  std::atomic<bool> closed_ = false;
  LeaseKeeper keeper_;
};

}  // namespace towline::pooling
