#pragma once

#include <mutex>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/layout/plan.hpp>

namespace towline {

/// A read-only mapping of another process's memory, which devices copy from where it lies. It is
/// pinned in windows, each once and when it is first read, so that a reader of a few tensors does
/// not pin a whole model.
///
/// A Lease on `shm` owns one. DevicePathSelector pins it while a batch is planned, and Pipeline and
/// `Peer::pin_for_reading` copy from it. Any thread may use it.
class PinnedMapping {
 public:
  static constexpr uint64_t kWindowBytes = 64 * kMiB;

  explicit PinnedMapping(std::shared_ptr<Allocation> mapping) : mapping_(std::move(mapping)) {}

  uint64_t size() const { return mapping_->size(); }

  /// Pins the windows that `plan` reads, and returns them. The plan's source offsets are changed
  /// from the mapping's to the result's. Once pinning has failed, every new window throws that
  /// error at once.
  Memory pin_for(Plan& plan, Device& device);

 private:
  Span window(uint64_t index, Device& device);

  const std::shared_ptr<Allocation> mapping_;
  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Allocation>> pinned_;
  Status failure_;
};

}  // namespace towline
