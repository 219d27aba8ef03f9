#pragma once

#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/runtime/runtime.hpp>

// A lease on the wire: the grant's id, whether it is writable, its layout and the backend's keys.
// For a grant that is on a device, or that the backend cannot reach, two strings follow: why it
// cannot, in which case there are no keys; and the grant's SharedBuffers, if any. Then a byte says
// whether the grant is on a device.

namespace towline {

/// The owner's side.
class LeaseOffer {
 public:
  /// May block, to register.
  LeaseOffer(Runtime& runtime, const std::string& backend, GrantId grant, const Layout& layout,
             const GrantedMemory& granted);

  /// With room for what an inlet adds to the keys.
  uint64_t size() const;
  /// Call it once.
  std::string serialize();

  /// Empty if the backend cannot reach the grant.
  std::optional<ExportedKeys> exported;
  /// What must not be freed until the peer has sent kUnmapped.
  std::vector<std::shared_ptr<Allocation>> mappable;

 private:
  std::string before_keys_;
  std::string after_keys_;
};

}  // namespace towline
