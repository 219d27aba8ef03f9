#pragma once

#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/control/requests.hpp>
#include <towline/transport/runtime/runtime.hpp>

namespace towline {

/// The owner's side.
class LeaseOffer {
 public:
  /// May block, to register.
  LeaseOffer(Runtime& runtime, const std::string& backend, GrantId grant, const Layout& layout,
             const GrantedMemory& granted);

  /// With room for what an endpoint adds to the keys.
  uint64_t size() const;
  /// Returns the reply, which points into this object.
  LeaseReply reply() const;

  /// Empty if the backend cannot reach the grant.
  std::optional<ExportedKeys> exported;
  /// What must not be freed until the peer has sent kUnmapped.
  std::vector<std::shared_ptr<Allocation>> mappable;

 private:
  GrantId grant_;
  bool writable_;
  std::string layout_;
  ReachabilityReply reachability_;
};

}  // namespace towline
