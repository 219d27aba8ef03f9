#pragma once

#include <condition_variable>
#include <mutex>
#include <set>

#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/backend/backend.hpp>
#include <towline/transport/control/handshake.hpp>

namespace towline {

/// The target's record of one grant: its tensors, and which sessions hold leases on it. Server
/// creates and revokes it on the user's thread. Session reads it on a worker, and adds leases on
/// the control thread. Any thread may use it.
class ExposedGrant : public std::enable_shared_from_this<ExposedGrant> {
 public:
  /// The things that a grant keeps alive until it is revoked.
  struct Contents {
    TensorSet tensors;
    /// An allocation of no bytes. Its destruction tells the registration cache that the grant has
    /// been revoked.
    std::shared_ptr<Allocation> lifetime;
  };

  ExposedGrant(GrantId id, std::string name, TensorSet tensors, bool writable,
               std::optional<Event> ready = {});

  GrantId id() const { return id_; }
  const std::string& name() const { return name_; }
  bool writable() const { return writable_; }
  /// Returns the event of the device work that was writing the tensors when they were exposed.
  const std::optional<Event>& ready() const { return ready_; }

  /// Returns the contents, or nothing once the grant has been withdrawn.
  std::optional<Contents> contents() const;

  /// Returns a lease that keeps `hold` alive, or null once the grant has been withdrawn. The
  /// session counts as a holder until the lease is destroyed.
  std::shared_ptr<const TargetLease> add_lease(SessionId session,
                                               std::shared_ptr<const Footprint> footprint,
                                               std::any hold);

  /// Refuses all later leases, and hands the contents to the caller.
  std::optional<Contents> withdraw();

  /// Returns the holder with the lowest id above `previous`, if any. Walking the holders in this
  /// way needs no allocation.
  std::optional<SessionId> holder_after(SessionId previous) const;
  /// Blocks until every lease has been destroyed. Returns false if `timeout` passes first.
  bool await_release(Duration timeout);

 private:
  const GrantId id_;
  const std::string name_;
  const bool writable_;
  const std::optional<Event> ready_;
  mutable std::mutex mutex_;
  std::condition_variable released_;
  std::optional<Contents> contents_;
  std::multiset<SessionId> holders_;
};

}  // namespace towline
