#pragma once

#include <deque>
#include <mutex>

#include <towline/storage/cuda/driver.hpp>
#include <towline/storage/cuda/queue_checksum.hpp>

namespace towline::cuda {

/// Runs the gather/scatter, checksum, reduction and change kernels on one GPU. Each Gpu owns one,
/// which GpuStream and `queue_checksum` call. Any thread may use it.
class KernelLauncher {
 public:
  /// Loading the kernels waits for the GPU's work and holds up other threads' calls, so it is done
  /// here and not in mid-transfer. If loading fails, only the calls that need a kernel throw.
  KernelLauncher(Device& device, const PrimaryContext& context);

  /// Queues the runs on `stream`, with one launch for each 16,384 runs.
  void copy(std::span<const Run> runs, Stream& stream);
  void sum(Region bytes, Sums& sums, Stream& stream);
  void reduce(ReducedTerms terms, Stream& stream);
  void compare(ComparedArrays arrays, Stream& stream);
  void add(AddedChanges changes, Stream& stream);

 private:
  /// The list of runs for one launch. The kernel bisects it, which across the bus would cost more
  /// than the copy. So a table is filled in pinned memory, and copied to the GPU's memory to be
  /// read. Tables are reused, because freeing either half would wait for the GPU.
  struct RunTable {
    std::shared_ptr<Allocation> on_host;
    std::shared_ptr<Allocation> on_gpu;
    std::shared_ptr<const Mark> last_use = {};
  };

  /// Launches a kernel that takes one struct, and whose threads share `items` among them.
  void launch_over(CUfunction kernel, uint64_t items, void* argument, Stream& stream);
  RunTable take_table();
  void launch(std::span<const Run> runs, const RunTable& table, Stream& stream);

  Device& device_;
  const PrimaryContext& context_;
  CUfunction kernel_ = nullptr;
  CUfunction sum_kernel_ = nullptr;
  CUfunction reduce_kernel_ = nullptr;
  CUfunction compare_kernel_ = nullptr;
  CUfunction add_kernel_ = nullptr;
  Status loaded_;
  std::mutex mutex_;
  /// The tables are in order of use, with the least recent first.
  std::deque<RunTable> tables_;
};

}  // namespace towline::cuda
