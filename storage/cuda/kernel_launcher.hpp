#pragma once

#include <deque>
#include <mutex>

#include <towline/storage/cuda/driver.hpp>
#include <towline/storage/cuda/queue_checksum.hpp>

namespace towline::cuda {

/// Runs the gather/scatter and checksum kernels on one GPU. Any thread may use it.
class KernelLauncher {
 public:
  /// Loading the kernels waits for the GPU's work and holds up other threads' calls, so it is done
  /// now and not in mid-transfer. If it fails, only a copy that needs the kernel does.
  KernelLauncher(Device& device, const PrimaryContext& context);

  /// One launch for each 16,384 runs.
  void copy(std::span<const Run> runs, Stream& stream);
  void sum(Region bytes, Sums& sums, Stream& stream);

 private:
  /// The kernel bisects its table, which across the bus would cost more than the copy. So a table
  /// is filled in pinned memory and read from the GPU's. Neither is freed: that would wait.
  struct RunTable {
    std::shared_ptr<Allocation> on_host;
    std::shared_ptr<Allocation> on_gpu;
    std::shared_ptr<const Mark> last_use = {};
  };

  RunTable take_table();
  void launch(std::span<const Run> runs, const RunTable& table, Stream& stream);

  Device& device_;
  const PrimaryContext& context_;
  CUfunction kernel_ = nullptr;
  CUfunction sum_kernel_ = nullptr;
  Status loaded_;
  std::mutex mutex_;
  /// The least recently used first.
  std::deque<RunTable> tables_;
};

}  // namespace towline::cuda
