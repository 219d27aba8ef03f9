#pragma once

#include <deque>
#include <mutex>

#include <towline/storage/cuda/driver.hpp>
#include <towline/storage/memory/device.hpp>

namespace towline::cuda {

/// Runs the gather/scatter kernel on one GPU. Any thread may use it.
class Launcher {
 public:
  Launcher(Device& device, const Context& context) : device_(device), context_(context) {}

  /// One launch for each 16,384 runs.
  void copy(std::span<const Run> runs, Stream& stream);

 private:
  /// The kernel bisects its table, which across the bus would cost more than the copy. So a table
  /// is filled in pinned memory and read from the GPU's. Neither is freed: that would wait.
  struct Table {
    std::shared_ptr<Allocation> filled;
    std::shared_ptr<Allocation> read;
    std::shared_ptr<const Mark> last_use = {};
  };

  CUfunction kernel();
  Table take_table();
  void launch(std::span<const Run> runs, const Table& table, Stream& stream);

  Device& device_;
  const Context& context_;
  std::mutex mutex_;
  CUfunction kernel_ = nullptr;
  /// The least recently used first.
  std::deque<Table> tables_;
};

}  // namespace towline::cuda
