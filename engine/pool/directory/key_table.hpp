#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <set>

#include <towline/engine/pool/directory/key_database.hpp>
#include <towline/transport/event.hpp>

namespace towline::pooling {

/// The KeyStore of an embedded directory, in the memory of the node that began the pool. That
/// node's own threads call it directly, and other processes reach it through remote_table.hpp, on
/// the agent's worker threads. Any thread may use it. Its leases have no timeout: each lasts until
/// `end_lease` is called.
class KeyTable final : public KeyStore {
 public:
  /// If there is a `database`, the table starts with its keys. Each change to an unleased key is
  /// then written there before anyone can see it.
  explicit KeyTable(std::unique_ptr<KeyDatabase> database = nullptr);

  /// Returns true if the table started with keys from its database.
  bool is_restored() const { return restored_; }

  Snapshot read(const std::vector<PrefixRange>& ranges) override;
  std::optional<Revision> write(const std::vector<KeyCondition>& guards,
                                const std::vector<KeyChange>& changes) override;
  LeaseId begin_lease() override;
  bool renew_lease(LeaseId lease) override;
  void end_lease(LeaseId lease) override;
  void await_change(const std::string& prefix, Revision seen, Duration timeout) override;

  /// Returns an event that ends once a key under `prefix` may have changed since `seen`.
  Event watch(const std::string& prefix, Revision seen);
  /// Fails every watch, present and future.
  void close();

 private:
  struct Value {
    std::string bytes;
    Revision revision;
    LeaseId lease;
  };

  /// Returns whether every guard holds. Throws NotFoundError if a change's lease has lapsed. The
  /// caller holds `mutex_`.
  bool guards_hold(const std::vector<KeyCondition>& guards,
                   const std::vector<KeyChange>& changes) const;
  /// Returns the changes that the database must record, which are those to unleased keys.
  std::vector<KeyChange> changes_to_persist(const std::vector<KeyChange>& changes) const;
  /// Applies the changes in memory, releases `lock`, and then ends the watches that they match.
  Revision apply(const std::vector<KeyChange>& changes, std::unique_lock<std::mutex> lock);

  /// A write holds this while it waits for the disk, so that its guards stay true. Reads go on
  /// meanwhile, and so do writes that only put leased keys, such as pins.
  std::mutex write_mutex_;
  const std::unique_ptr<KeyDatabase> database_;
  bool restored_ = false;
  std::mutex mutex_;
  Revision revision_;
  std::map<std::string, Value> values_;
  std::map<LeaseId, std::set<std::string>> leases_;
  /// The keys that have changed since `oldest_known_`, oldest first.
  std::deque<std::pair<Revision, std::string>> recent_;
  Revision oldest_known_;
  /// Maps each watched prefix to the event of its next change.
  std::map<std::string, Event, std::less<>> watches_;
  Status closed_;
};

}  // namespace towline::pooling
