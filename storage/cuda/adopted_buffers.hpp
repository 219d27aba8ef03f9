#pragma once

#include <map>
#include <mutex>
#include <set>

#include <towline/common/units.hpp>
#include <towline/storage/cuda/driver.hpp>
#include <towline/storage/memory/device.hpp>

namespace towline::cuda {

/// Keeps one Allocation for each `cudaMalloc` buffer in which another library's tensors have been
/// seen, so that the buffer's registrations are reused. Nobody reports when such a buffer is freed,
/// so each is known by its id, which the driver never uses twice.
///
/// Each Gpu owns one, and `cuda::adopt` calls it. Any thread may use it.
class AdoptedBuffers {
 public:
  AdoptedBuffers(Device& device, const PrimaryContext& context)
      : device_(device), context_(context) {}

  /// Implements `cuda::adopt`.
  std::shared_ptr<Allocation> adopt(Region region, std::shared_ptr<const void> keeper);
  /// Drops the buffers that have been freed, whose registrations may still hold their pages.
  /// `adopt` calls this at most once a second.
  void sweep();
  /// Notes that a NIC is about to hold pages at `address`, which keeps them from being freed. If
  /// they are in an adopted buffer, a thread sweeps once a second until that buffer has gone.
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
