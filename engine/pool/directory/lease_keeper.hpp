#pragma once

#include <map>

#include <towline/engine/base/periodic_task.hpp>
#include <towline/engine/pool/directory/key_store.hpp>

namespace towline::pooling {

enum class OnLeaseExpiry : uint8_t { kRestore, kForget };

/// The keys that last only while this process does. It renews their lease, and after a lapse takes
/// a new one and puts them back. Any thread may use it.
class LeaseKeeper {
 public:
  /// `store` must outlive it.
  LeaseKeeper(KeyStore& store, Duration period);
  ~LeaseKeeper() { close(); }

  /// Puts a key that no other call names, unless a guard fails, and gives its revision.
  std::optional<KeyStore::Revision> put(const std::string& key, std::string value,
                                        const std::vector<KeyStore::KeyCondition>& guards = {},
                                        OnLeaseExpiry on_expiry = OnLeaseExpiry::kRestore);
  /// Gives a key that is restored another value soon. It does not wait.
  void update(const std::string& key, std::string value);
  /// Looks for a lapse now, and not at the end of the period. It does not wait.
  void check() { renewer_.poke(); }
  /// Deletes the key soon. It does not wait.
  void release(const std::string& key);
  /// Waits for the updates and deletions, if there are any.
  void flush();

  /// Ends the lease, if the store can be reached.
  void close();

 private:
  KeyStore::LeaseId current_lease();
  void renew_and_write();

  KeyStore& store_;
  std::mutex mutex_;
  KeyStore::LeaseId lease_ = KeyStore::LeaseId::kNone;
  /// A `put` waits for a lease.
  bool lease_wanted_ = false;
  /// Those to restore.
  std::map<std::string, std::string> restorable_;
  /// The updates and deletions that are yet to be written.
  std::vector<KeyStore::KeyChange> queued_;
  /// It alone begins leases, restores and deletes.
  PeriodicTask renewer_;
};

}  // namespace towline::pooling
