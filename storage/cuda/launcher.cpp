#include <scatter_image.hpp>

#include <algorithm>

#include <towline/storage/cuda/launcher.hpp>
#include <towline/storage/cuda/scatter.hpp>

namespace towline::cuda {
namespace {

constexpr size_t kTableRows = 16'384;
constexpr size_t kMostTables = 32;
constexpr unsigned kThreads = 256;
// Enough loads in flight to fill the memory's bandwidth.
constexpr uint64_t kMostBlocks = 1024;

}  // namespace

CUfunction Launcher::kernel() {
  const std::scoped_lock lock(mutex_);
  if (kernel_ != nullptr) return kernel_;
  CUmodule module = nullptr;
  context_.call("load the kernel (is this GPU among TOWLINE_CUDA_ARCHITECTURES?)",
                &Driver::module_load_data, &module, kScatterImage);
  context_.call("find the kernel", &Driver::module_get_function, &kernel_, module,
                "towline_scatter");
  return kernel_;
}

Launcher::Table Launcher::take_table() {
  std::unique_lock lock(mutex_);
  auto found =
      std::ranges::find_if(tables_, [](const Table& each) { return each.last_use->reached(); });
  if (found == tables_.end() && tables_.size() >= kMostTables) found = tables_.begin();
  if (found == tables_.end()) {
    lock.unlock();
    constexpr uint64_t kBytes = kTableRows * sizeof(TiledRun);
    return {Allocation::create(kBytes, Location::pinned(device_)), device_.allocate(kBytes)};
  }
  Table table = std::move(*found);
  tables_.erase(found);
  lock.unlock();
  table.last_use->wait();
  return table;
}

void Launcher::launch(std::span<const Run> runs, const Table& table, Stream& stream) {
  auto* row = reinterpret_cast<TiledRun*>(table.filled->data());
  uint64_t tiles = 0;
  for (const Run& run : runs) {
    *row++ = {run, tiles};
    tiles += tile_count(run);
  }
  uint64_t rows = runs.size();
  CUdeviceptr address = table.read->region().start;
  auto* const handle = static_cast<CUstream>(stream.handle());
  CUfunction function = kernel();
  context_.call("copy", &Driver::memcpy_async, address, table.filled->region().start,
                rows * sizeof(TiledRun), handle);
  std::array<void*, 3> arguments{&address, &rows, &tiles};
  context_.call("launch the kernel", &Driver::launch_kernel, function,
                static_cast<unsigned>(std::min(tiles, kMostBlocks)), 1U, 1U, kThreads, 1U, 1U, 0U,
                handle, arguments.data(), nullptr);
}

void Launcher::copy(std::span<const Run> runs, Stream& stream) {
  while (!runs.empty()) {
    const std::span some = runs.first(std::min(runs.size(), kTableRows));
    runs = runs.subspan(some.size());
    Table table = take_table();
    const Status launched = attempt([&] { launch(some, table, stream); });
    table.last_use = stream.mark();
    const std::scoped_lock lock(mutex_);
    tables_.push_back(std::move(table));
    launched.check();
  }
}

}  // namespace towline::cuda
