#pragma once

#include <towline/transport/control/requests.hpp>
#include <towline/transport/runtime/runtime.hpp>
#include <towline/transport/target/exposed_grant.hpp>

namespace towline {

/// A lease offer exports a grant through a backend, and holds the parts of the LeaseReply. Session
/// creates one on a worker, and turns it into the reply on the control thread.
class LeaseOffer {
 public:
  /// Exports the grant. It may block, to register the memory.
  LeaseOffer(Runtime& runtime, const std::string& backend, const Layout& layout,
             const GrantedMemory& granted);

  /// Returns a bound on the reply's size, with room for what an endpoint adds to the keys.
  uint64_t size() const;
  /// Returns the reply, which points into this object.
  LeaseReply reply(const ExposedGrant& grant) const;

  /// The backend's keys. They are absent if the backend cannot reach the grant.
  std::optional<ExportedKeys> exported;
  /// The allocations that must not be freed until the initiator has sent kUnmapped.
  std::vector<std::shared_ptr<Allocation>> mappable;

 private:
  std::string layout_;
  ReachabilityReply reachability_;
};

}  // namespace towline
