#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include <towline/common/descriptor.hpp>
#include <towline/storage/memory/region.hpp>

namespace towline {

/// Whether other processes on this host can be given a read-only mapping of new memory. Shared
/// memory takes a descriptor, seldom gets huge pages, and is not copied by a fork.
enum class Sharing : uint8_t { kPrivate, kShared };

/// The owner of a piece of host memory. While it lives, its addresses name the same pages.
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

  /// Zeroed and page-aligned; on transparent huge pages where the system gives them.
  /// Memory that cannot be shared is private, with a warning the first time.
  static std::shared_ptr<Allocation> create(uint64_t size, Sharing sharing = Sharing::kPrivate);

  /// Describes memory that `keeper` keeps in place.
  Allocation(void* data, uint64_t size, std::shared_ptr<const void> keeper, Descriptor file = {});
  ~Allocation();

  std::byte* data() const { return data_; }
  uint64_t size() const { return size_; }
  Region region() const { return {reinterpret_cast<uintptr_t>(data_), size_}; }
  /// For shared memory, the sealed file that it is the whole of.
  const Descriptor& file() const { return file_; }

  void add_dependent(std::weak_ptr<Dependent> dependent);

 private:
  std::byte* data_;
  uint64_t size_;
  std::shared_ptr<const void> keeper_;
  Descriptor file_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<Dependent>> dependents_;
};

uint64_t page_size();

}  // namespace towline
