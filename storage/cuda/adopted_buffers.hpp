#pragma once

#include <map>
#include <mutex>

#include <towline/common/units.hpp>
#include <towline/storage/cuda/virtual_memory.hpp>

namespace towline::cuda {

/// Keeps one Allocation for each buffer in which another library's tensors have been seen, so that
/// the buffer's registrations are reused. A buffer comes from `cudaMalloc`, or is the mappings of
/// memory from cuMemCreate that a tensor lies on. Nobody reports when either is freed, so each is
/// known by its ids.
///
/// Each Gpu owns one, and `cuda::adopt` calls it. Any thread may use it.
class AdoptedBuffers {
 public:
  AdoptedBuffers(Device& device, const PrimaryContext& context)
      : device_(device), context_(context) {}

  /// Implements `cuda::adopt`.
  std::shared_ptr<Allocation> adopt(Region region, std::shared_ptr<const void> keeper);

  /// Returns the handle for memory from cuMemCreate, which stays the same while the memory does.
  /// Throws unless `region` is a whole buffer that can be exported.
  MappingsHandle share(Region region);

  /// Drops the buffers that have been freed, whose registrations may still hold their pages.
  /// `adopt` calls this at most once a second.
  void sweep();

  /// Notes that a NIC is about to hold pages at `address`, which keeps them from being freed. If
  /// they are in an adopted buffer, a thread sweeps once a second until that buffer has gone.
  void watch(uint64_t address);

 private:
  using Backings = std::vector<Backing>;

  struct AdoptedBuffer {
    std::shared_ptr<Allocation> allocation;
    std::unique_ptr<DescriptorOffer> offer;
    bool is_watched = false;
  };

  /// Returns the backings that `region` lies on, or nothing if the driver does not tell them.
  Backings find_backings(Region region) const;
  void sweep_while_watching();

  Device& device_;
  const PrimaryContext& context_;
  std::mutex mutex_;
  Clock::time_point last_sweep_;
  std::map<Backings, AdoptedBuffer> buffers_;
  bool has_thread_ = false;
};

}  // namespace towline::cuda
