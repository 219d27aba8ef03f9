#pragma once

#include <condition_variable>
#include <mutex>
#include <set>

#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/backend/backend.hpp>
#include <towline/transport/control/handshake.hpp>

namespace towline {

/// The owner's record of one grant: its tensors, and which sessions have them on lease.
/// Any thread may use it.
class ExposedGrant : public std::enable_shared_from_this<ExposedGrant> {
 public:
  /// What a grant holds until it is revoked.
  struct Contents {
    TensorSet tensors;
    /// An allocation of no bytes, whose death tells the keys that the grant has been revoked.
    std::shared_ptr<Allocation> lifetime;
  };

  ExposedGrant(GrantId id, std::string name, TensorSet tensors, bool writable,
               std::optional<Event> ready = {});

  GrantId id() const { return id_; }
  const std::string& name() const { return name_; }
  bool writable() const { return writable_; }
  /// The end of the work that was writing the tensors on a device when they were exposed.
  const std::optional<Event>& ready() const { return ready_; }

  /// Empty once withdrawn.
  std::optional<Contents> contents() const;

  /// Null once withdrawn. The session is a holder until the lease, which keeps `hold`, is
  /// destroyed.
  std::shared_ptr<const TargetLease> add_lease(SessionId session,
                                               std::shared_ptr<const Footprint> footprint,
                                               std::any hold);

  /// Makes no more leases, and gives up the tensors.
  std::optional<Contents> withdraw();

  /// The holder with the lowest id above `previous`, or none. Walking them so needs no memory.
  std::optional<SessionId> holder_after(SessionId previous) const;
  /// False when `timeout` passes with a lease still out.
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
