#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include <towline/common/descriptor.hpp>
#include <towline/storage/memory/region.hpp>

namespace towline {

class Device;

/// Says whether other processes on this host can be given a read-only mapping of new memory. Shared
/// memory takes a descriptor, seldom gets huge pages, and is not copied by a fork.
enum class Sharing : uint8_t { kPrivate, kShared };

/// Says where new memory is allocated.
struct Location {
  enum class Kind : uint8_t { kHost, kPinned, kDevice, kScratch };

  /// Chooses ordinary host memory.
  Location(Sharing how = Sharing::kPrivate) : sharing(how) {}  // NOLINT(*-explicit-constructor)
  /// Chooses host memory that devices copy to and from at the speed of their bus.
  static Location pinned(Device& device, Sharing how = Sharing::kPrivate) {
    return {Kind::kPinned, &device, how};
  }
  /// Chooses a device's own memory, or host memory if `device` is null.
  static Location on(Device* device) {
    return {device != nullptr ? Kind::kDevice : Kind::kHost, device};
  }
  /// Chooses memory from `Device::allocate_scratch`, or host memory if `device` is null.
  static Location scratch(Device* device) {
    return {device != nullptr ? Kind::kScratch : Kind::kHost, device};
  }

  Kind kind = Kind::kHost;
  Device* device = nullptr;
  Sharing sharing;

 private:
  Location(Kind where, Device* whose, Sharing how = Sharing::kPrivate)
      : kind(where), device(whose), sharing(how) {}
};

/// The owner of a piece of memory. While it lives, its addresses name the same pages.
/// Any thread may use it.
class Allocation {
 public:
  /// Something that is only valid while an allocation lives, such as a cached registration.
  class Dependent {
   public:
    virtual ~Dependent() = default;
    /// Runs on the thread that drops the allocation, before the memory is freed.
    virtual void owner_died() noexcept = 0;
  };

  /// Allocates zeroed memory. Host memory is page-aligned, and on transparent huge pages where the
  /// system gives them. If memory cannot be shared as asked, it is private, with a warning the
  /// first time.
  static std::shared_ptr<Allocation> create(uint64_t size, Location location = {});

  /// Describes memory that `keeper` keeps in place.
  Allocation(void* data, uint64_t size, std::shared_ptr<const void> keeper, Descriptor file = {});
  Allocation(Device& device, Region region, std::shared_ptr<const void> keeper);
  ~Allocation();

  std::byte* data() const { return data_; }
  uint64_t size() const { return size_; }
  Region region() const { return {reinterpret_cast<uintptr_t>(data_), size_}; }
  /// Returns the device that holds the memory, or null for host memory. Only that device can touch
  /// the bytes.
  Device* device() const { return device_; }
  /// For shared memory, returns the sealed file that holds exactly this allocation.
  const Descriptor& file() const { return file_; }

  /// Returns the address ranges that only align the allocation's tensors, and so hold nobody's
  /// data.
  const std::vector<Region>& padding() const { return padding_; }
  /// Only the allocation's creator may call this, before another thread can see the allocation.
  void set_padding(std::vector<Region> padding) { padding_ = std::move(padding); }

  /// Returns what keeps the memory in place, if anything here does. Whoever holds that puts off the
  /// free, but not the allocation's end.
  const std::shared_ptr<const void>& keeper() const { return keeper_; }

  void add_dependent(std::weak_ptr<Dependent> dependent);

 private:
  std::byte* data_;
  uint64_t size_;
  Device* device_ = nullptr;
  std::shared_ptr<const void> keeper_;
  Descriptor file_;
  std::vector<Region> padding_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<Dependent>> dependents_;
};

uint64_t page_size();
/// Returns the whole pages that a region of the address space lies on.
Region whole_pages(Region region);

}  // namespace towline
