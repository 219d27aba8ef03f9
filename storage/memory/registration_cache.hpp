#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <towline/storage/memory/memory.hpp>

namespace towline {

/// Says what a registration lets a NIC do with memory.
enum class Access : uint8_t { kLocalRead, kLocalWrite, kRemoteRead, kRemoteWrite };

/// Says how closely a registration for peers follows the bytes that they were granted.
enum class RemoteBounds : uint8_t {
  /// The registration holds the granted bytes and no others.
  kExact,
  /// The registration may hold more, as a local one does. This is for a backend whose keys do not
  /// confine a peer.
  kLoose,
};

/// A region that is registered with a NIC, perhaps as part of a larger one. Dropping the last
/// `handle` deregisters it.
struct Registration {
  Region region;
  std::shared_ptr<void> handle;
};

/// Holds the registrations that cover some spans. They stay valid while this object and the spans'
/// owners live.
class RegisteredMemory {
 public:
  RegisteredMemory() = default;
  explicit RegisteredMemory(std::vector<Registration> ordered) : parts_(std::move(ordered)) {}

  /// Returns the registration that holds `address`, or null.
  const Registration* find(uint64_t address) const;
  std::span<const Registration> parts() const { return parts_; }

 private:
  std::vector<Registration> parts_;
};

/// Keeps registrations for reuse, separately for each kind of access. The verbs and UCX backends
/// own these caches, and call them from `export_memory` and `register_local`. Any thread may use
/// one, and a miss blocks it while the memory is registered.
///
/// A registration pins pages, not addresses. So each one leaves the cache as soon as any allocation
/// that it was made for dies, before those addresses can name other pages. A device's Allocation
/// can outlive its memory, so each such allocation has registrations of its own.
class RegistrationCache {
 public:
  /// Registers one region with a NIC and returns its handle, or throws. It is told which device
  /// holds the region, if any.
  using Registrar = std::function<std::shared_ptr<void>(Region, Access, Device*)>;

  /// No region above `max_region` bytes is passed to `registrar`.
  RegistrationCache(Registrar registrar, uint64_t max_region,
                    RemoteBounds bounds = RemoteBounds::kExact);

  /// Covers `spans`: takes their union, and registers the parts of it that are not cached.
  ///
  /// With exact bounds, a registration for peers lies inside that union, so a wider one that was
  /// cached for another grant is replaced. Any other registration also takes in the gaps between
  /// spans whose pages touch. In a device's memory a registration stays within one allocation, and
  /// a local registration covers that whole allocation.
  ///
  /// A registration also leaves the cache when the last `lifetime` that it was acquired for dies,
  /// unless it was once acquired with none.
  RegisteredMemory acquire(std::span<const Span> spans, Access access,
                           Allocation* lifetime = nullptr);

 private:
  struct RegistrationIndex;
  class CachedRegistration;

  std::shared_ptr<RegistrationIndex> index_;
};

}  // namespace towline
