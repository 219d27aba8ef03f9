#pragma once

#include <mutex>
#include <optional>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/layout/plan.hpp>

namespace towline {

/// A read-only mapping of another process's memory, which devices copy from where it lies. It is
/// pinned in windows, each once and when it is first read, so that a reader of a few tensors does
/// not pin a whole model.
///
/// A Lease on `shm` owns one. DevicePathSelector pins it while a batch is planned, and Pipeline and
/// `Peer::find_pinned` copy from it. Any thread may use it.
class PinnedMapping {
 public:
  static constexpr uint64_t kWindowBytes = 64 * kMiB;

  explicit PinnedMapping(std::shared_ptr<Allocation> mapping) : mapping_(std::move(mapping)) {}

  uint64_t size() const { return mapping_->size(); }

  /// Pins the windows that `plan` reads. Once pinning has failed, every new window throws that
  /// error at once.
  void pin(const Plan& plan, Device& device);

  /// Returns the windows that `plan` reads, and changes its source offsets from the mapping's to
  /// the result's. Returns nothing, and never waits, if some window has not been pinned.
  std::optional<Memory> find(Plan& plan);

 private:
  std::shared_ptr<Allocation> find_window(uint64_t index);

  const std::shared_ptr<Allocation> mapping_;
  /// This lock is held while a window is pinned, which is slow, and guards `failure_`.
  std::mutex pinning_;
  Status failure_;
  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Allocation>> pinned_;
};

}  // namespace towline
