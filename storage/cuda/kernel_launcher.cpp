#include <kernel_image.hpp>

#include <algorithm>

#include <towline/storage/cuda/kernel_launcher.hpp>
#include <towline/storage/cuda/scatter.hpp>

namespace towline::cuda {
namespace {

constexpr size_t kTableRows = 16'384;
constexpr unsigned kThreads = 256;
// This many blocks keep enough loads in flight to saturate the GPU's own memory, or the bus. More
// would only crowd out compute.
constexpr uint64_t kMostBlocks = 1024;
constexpr uint64_t kMostBlocksOverBus = 64;

}  // namespace

KernelLauncher::KernelLauncher(Device& device, const PrimaryContext& context)
    : device_(device), context_(context) {
  loaded_ = attempt([&] {
    CUmodule module = nullptr;
    context.call("load the kernel (is this GPU among TOWLINE_CUDA_ARCHITECTURES?)",
                 &Driver::module_load_data, &module, kKernelImage);
    const auto find = [&](CUfunction& kernel, const char* name) {
      context.call("find the kernel", &Driver::module_get_function, &kernel, module, name);
    };
    find(kernel_, "towline_scatter");
    find(sum_kernel_, "towline_sum");
    find(reduce_kernel_, "towline_reduce");
    find(compare_kernel_, "towline_compare");
    find(add_kernel_, "towline_add_changes");
  });
}

// This makes a new table and never waits for a busy one, which may be queued behind any amount of
// compute.
KernelLauncher::RunTable KernelLauncher::take_table() {
  std::unique_lock lock(mutex_);
  const auto idle =
      std::ranges::find_if(tables_, [](const RunTable& each) { return each.last_use->reached(); });
  if (idle == tables_.end()) {
    lock.unlock();
    constexpr uint64_t kBytes = kTableRows * sizeof(TiledRun);
    return {Allocation::create(kBytes, Location::pinned(device_)), device_.allocate(kBytes)};
  }
  RunTable table = std::move(*idle);
  tables_.erase(idle);
  return table;
}

void KernelLauncher::launch(std::span<const Run> runs, const RunTable& table, Stream& stream) {
  auto* row = reinterpret_cast<TiledRun*>(table.on_host->data());
  uint64_t tiles = 0;
  for (const Run& run : runs) {
    *row++ = {run, tiles};
    tiles += tile_count(run);
  }
  uint64_t rows = runs.size();
  CUdeviceptr address = table.on_gpu->region().start;
  auto* const handle = static_cast<CUstream>(stream.handle());
  const bool over_bus =
      device_.reaches({runs[0].source, 1}) || device_.reaches({runs[0].destination, 1});
  const uint64_t blocks = std::min(tiles, over_bus ? kMostBlocksOverBus : kMostBlocks);
  context_.call("copy", &Driver::memcpy_async, address, table.on_host->region().start,
                rows * sizeof(TiledRun), handle);
  std::array<void*, 3> arguments{&address, &rows, &tiles};
  context_.call("launch the kernel", &Driver::launch_kernel, kernel_, static_cast<unsigned>(blocks),
                1U, 1U, kThreads, 1U, 1U, 0U, handle, arguments.data(), nullptr);
}

void KernelLauncher::copy(std::span<const Run> runs, Stream& stream) {
  while (!runs.empty()) {
    loaded_.check();
    const std::span some = runs.first(std::min(runs.size(), kTableRows));
    runs = runs.subspan(some.size());
    RunTable table = take_table();
    const Status launched = attempt([&] { launch(some, table, stream); });
    const Status kept = attempt([&] {
      table.last_use = stream.mark();
      const std::scoped_lock lock(mutex_);
      tables_.push_back(table);
    });
    // A table that could not be kept is about to be freed, so the kernel that reads it must end
    // first.
    if (!kept.ok()) stream.drain();
    launched.check();
    kept.check();
  }
}

void KernelLauncher::sum(Region bytes, Sums& sums, Stream& stream) {
  loaded_.check();
  // Each block sends a word across the bus, so there are few blocks and each is as large as it can
  // be.
  constexpr unsigned kSumThreads = 1024;
  const uint64_t blocks = std::min(bytes.size / kTileBytes + 1, uint64_t{sums.size()});
  uint64_t* results = sums.data();
  std::array<void*, 3> arguments{&bytes.start, &bytes.size, static_cast<void*>(&results)};
  context_.call("launch the kernel", &Driver::launch_kernel, sum_kernel_,
                static_cast<unsigned>(blocks), 1U, 1U, kSumThreads, 1U, 1U, 0U,
                static_cast<CUstream>(stream.handle()), arguments.data(), nullptr);
}

void KernelLauncher::reduce(ReducedTerms terms, Stream& stream) {
  launch_over(reduce_kernel_, terms.elements, &terms, stream);
}

void KernelLauncher::compare(ComparedArrays arrays, Stream& stream) {
  launch_over(compare_kernel_, arrays.size / ComparedArrays::kTileBytes, &arrays, stream);
}

void KernelLauncher::add(AddedChanges changes, Stream& stream) {
  launch_over(add_kernel_, changes.count, &changes, stream);
}

void KernelLauncher::launch_over(CUfunction kernel, uint64_t items, void* argument,
                                 Stream& stream) {
  loaded_.check();
  const uint64_t blocks = std::min(items / kThreads + 1, kMostBlocks);
  context_.call("launch the kernel", &Driver::launch_kernel, kernel, static_cast<unsigned>(blocks),
                1U, 1U, kThreads, 1U, 1U, 0U, static_cast<CUstream>(stream.handle()), &argument,
                nullptr);
}

}  // namespace towline::cuda
