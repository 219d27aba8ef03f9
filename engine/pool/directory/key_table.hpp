#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <set>

#include <towline/engine/pool/directory/key_database.hpp>
#include <towline/transport/event.hpp>

namespace towline::pooling {

/// The store in this process's memory. Its leases last until they are ended.
class KeyTable final : public KeyStore {
 public:
  /// With a `database`, the keys that have no lease begin as it has them, and each change to them
  /// is there before anyone can see it.
  explicit KeyTable(std::unique_ptr<KeyDatabase> database = nullptr);

  /// Whether it began with keys from its database.
  bool is_restored() const { return restored_; }

  Snapshot read(const std::vector<PrefixRange>& ranges) override;
  std::optional<Revision> write(const std::vector<KeyCondition>& guards,
                                const std::vector<KeyChange>& changes) override;
  LeaseId begin_lease() override;
  bool renew_lease(LeaseId lease) override;
  void end_lease(LeaseId lease) override;
  void await_change(const std::string& prefix, Revision seen, Duration timeout) override;

  /// Ends when `await_change` would return, but for its timeout.
  Event watch(const std::string& prefix, Revision seen);
  /// Fails every watch, present and future.
  void close();

 private:
  struct Value {
    std::string bytes;
    Revision revision;
    LeaseId lease;
  };

  /// Throws if a lease has lapsed.
  bool guards_hold(const std::vector<KeyCondition>& guards,
                   const std::vector<KeyChange>& changes) const;
  /// Those of `changes` that the database must have.
  std::vector<KeyChange> changes_to_persist(const std::vector<KeyChange>& changes) const;
  /// Unlocks, and then ends the watches.
  Revision apply(const std::vector<KeyChange>& changes, std::unique_lock<std::mutex> lock);

  /// Held across the wait for the disk, so that the write's guards stay true. Reads go on
  /// meanwhile, and so do writes that only put leased keys, such as pins.
  std::mutex write_mutex_;
  const std::unique_ptr<KeyDatabase> database_;
  bool restored_ = false;
  std::mutex mutex_;
  Revision revision_;
  std::map<std::string, Value> values_;
  std::map<LeaseId, std::set<std::string>> leases_;
  /// The keys that have changed since `oldest_known_`.
  std::deque<std::pair<Revision, std::string>> recent_;
  Revision oldest_known_;
  /// By prefix.
  std::map<std::string, Event, std::less<>> watches_;
  Status closed_;
};

}  // namespace towline::pooling
