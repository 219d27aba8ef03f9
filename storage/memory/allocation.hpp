#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include <towline/common/descriptor.hpp>
#include <towline/storage/memory/region.hpp>

namespace towline {

class Device;

/// Whether other processes on this host can be given a read-only mapping of new memory. Shared
/// memory takes a descriptor, seldom gets huge pages, and is not copied by a fork.
enum class Sharing : uint8_t { kPrivate, kShared };

/// Where new memory goes.
struct Location {
  enum class Kind : uint8_t { kHost, kPinned, kDevice, kScratch };

  /// Ordinary host memory.
  Location(Sharing how = Sharing::kPrivate) : sharing(how) {}  // NOLINT(*-explicit-constructor)
  /// Host memory that devices copy to and from at the speed of their bus.
  static Location pinned(Device& device, Sharing how = Sharing::kPrivate) {
    return {Kind::kPinned, &device, how};
  }
  /// A device's own memory; or for null, the host's.
  static Location on(Device* device) {
    return {device != nullptr ? Kind::kDevice : Kind::kHost, device};
  }
  /// The same, but from `Device::allocate_scratch`.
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

  /// Zeroed. Host memory is page-aligned, and on transparent huge pages where the system gives
  /// them. Memory that cannot be shared is private, with a warning the first time.
  static std::shared_ptr<Allocation> create(uint64_t size, Location location = {});

  /// Describes memory that `keeper` keeps in place.
  Allocation(void* data, uint64_t size, std::shared_ptr<const void> keeper, Descriptor file = {});
  Allocation(Device& device, Region region, std::shared_ptr<const void> keeper);
  ~Allocation();

  std::byte* data() const { return data_; }
  uint64_t size() const { return size_; }
  Region region() const { return {reinterpret_cast<uintptr_t>(data_), size_}; }
  /// Null for host memory. Otherwise only that device can touch the bytes.
  Device* device() const { return device_; }
  /// For shared memory, the sealed file that it is the whole of.
  const Descriptor& file() const { return file_; }

  /// The addresses in it that only align its tensors, and so hold nobody's data.
  const std::vector<Region>& padding() const { return padding_; }
  /// Only its maker may call this, before another thread can see the allocation.
  void set_padding(std::vector<Region> padding) { padding_ = std::move(padding); }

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
/// The pages that a region of the address space lies on.
Region whole_pages(Region region);

}  // namespace towline
