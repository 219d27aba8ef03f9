#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <towline/storage/memory/memory.hpp>

namespace towline {

/// What a registration lets a NIC do with memory.
enum class Access : uint8_t { kLocalRead, kLocalWrite, kRemoteRead, kRemoteWrite };

/// How closely a registration for peers follows the bytes that they were granted.
enum class RemoteBounds : uint8_t {
  /// It holds those bytes and no others.
  kExact,
  /// It may hold more, as a local one does. This is for a backend whose keys confine no peer.
  kLoose,
};

/// A region that a NIC knows, perhaps as part of a larger one. Dropping the last `handle`
/// deregisters it.
struct Registration {
  Region region;
  std::shared_ptr<void> handle;
};

/// Registrations that cover some spans, and stay valid while this and the spans' owners live.
class RegisteredMemory {
 public:
  RegisteredMemory() = default;
  explicit RegisteredMemory(std::vector<Registration> ordered) : parts_(std::move(ordered)) {}

  /// The registration that holds `address`, or null.
  const Registration* find(uint64_t address) const;
  std::span<const Registration> parts() const { return parts_; }

 private:
  std::vector<Registration> parts_;
};

/// Keeps registrations for reuse, apart for each kind of access. Any thread may use it.
///
/// A registration pins pages, not addresses. So each one leaves the cache as soon as any allocation
/// that it was made for dies, before those addresses can name other pages. A device's allocation
/// can outlive its memory, so those are cached apart, each under its own identity.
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
  /// cached for another grant is replaced. Any other also takes in the gaps between spans whose
  /// pages touch. In a device's memory a registration stays within one allocation, and a local one
  /// takes all of that.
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
