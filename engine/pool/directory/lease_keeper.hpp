#pragma once

#include <map>

#include <towline/engine/base/periodic_task.hpp>
#include <towline/engine/pool/directory/key_store.hpp>

namespace towline::pooling {

enum class OnLeaseExpiry : uint8_t { kRestore, kForget };

/// Keeps the keys that should last only while this process does, such as pins and a node's
/// membership. Its own thread, "towline-lease", renews their lease. After a lapse that thread takes
/// a new lease, and puts back the keys that were put with `kRestore`.
///
/// Each `Directory` owns one. Any thread may use it.
class LeaseKeeper {
 public:
  /// `store` must outlive it.
  LeaseKeeper(KeyStore& store, Duration period);
  ~LeaseKeeper() { close(); }

  /// Puts a leased key, and returns its revision, or nothing if a guard failed. No other call may
  /// have put the same key.
  std::optional<KeyStore::Revision> put(const std::string& key, std::string value,
                                        const std::vector<KeyStore::KeyCondition>& guards = {},
                                        OnLeaseExpiry on_expiry = OnLeaseExpiry::kRestore);
  /// Queues a new value for a key that was put with `kRestore`, and does not wait.
  void update(const std::string& key, std::string value);
  /// Has the lease checked now and not at the end of the period, and does not wait.
  void check() { renewer_.poke(); }
  /// Queues the key's deletion, and does not wait.
  void release(const std::string& key);
  /// Waits until the queued updates and deletions have been written.
  void flush();

  /// Ends the lease, if the store can be reached.
  void close();

 private:
  KeyStore::LeaseId current_lease();
  void renew_and_write();

  KeyStore& store_;
  std::mutex mutex_;
  KeyStore::LeaseId lease_ = KeyStore::LeaseId::kNone;
  /// True while a `put` is waiting for a lease.
  bool lease_wanted_ = false;
  /// The keys to put back after a lapse, with their values.
  std::map<std::string, std::string> restorable_;
  /// The updates and deletions that are yet to be written.
  std::vector<KeyStore::KeyChange> queued_;
  /// Only this task begins leases, restores keys and writes `queued_`.
  PeriodicTask renewer_;
};

}  // namespace towline::pooling
