#pragma once

#include <map>
#include <mutex>
#include <set>

#include <towline/common/units.hpp>
#include <towline/storage/cuda/driver.hpp>
#include <towline/storage/memory/device.hpp>

namespace towline::cuda {

/// An Allocation for each `cudaMalloc` buffer that others' tensors have been seen in. No one says
/// when such a buffer is freed, so each is known by its id, which the driver never uses twice. Any
/// thread may use it.
class AdoptedBuffers {
 public:
  AdoptedBuffers(Device& device, const PrimaryContext& context)
      : device_(device), context_(context) {}

  /// See `cuda::adopt`.
  std::shared_ptr<Allocation> adopt(Region region, std::shared_ptr<const void> keeper);
  /// Drops the buffers that have gone, whose registrations may still hold their pages. Adopting
  /// does so once a second.
  void sweep();
  /// A NIC is about to hold pages at `address`, which keeps them from being freed. If they are in
  /// one of these buffers, a thread sweeps once a second until that has gone.
  void watch(uint64_t address);

 private:
  void sweep_while_watching();
  std::shared_ptr<Allocation> find_or_add(uint64_t id, Region buffer);

  Device& device_;
  const PrimaryContext& context_;
  std::mutex mutex_;
  Clock::time_point last_sweep_;
  std::map<uint64_t, std::shared_ptr<Allocation>> by_id_;
  /// The ids of the buffers that a NIC may hold.
  std::set<uint64_t> watched_;
  bool has_thread_ = false;
};

}  // namespace towline::cuda
