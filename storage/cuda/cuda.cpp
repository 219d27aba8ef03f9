#include <map>

#include <towline/storage/cuda/cuda.hpp>
#include <towline/storage/cuda/gpu.hpp>
#include <towline/storage/cuda/gpu_stream.hpp>
#include <towline/storage/cuda/queue_checksum.hpp>

namespace towline::cuda {
namespace {

Gpu& gpu_at(int ordinal) {
  // The GPUs are never destroyed, because their memory may be freed while the process exits.
  static auto* const kGpus = new std::map<int, Gpu>;
  static std::mutex mutex;
  try {
    const std::scoped_lock lock(mutex);
    return kGpus->try_emplace(ordinal, ordinal).first->second;
  } catch (const Error& error) {
    throw ResourceError("cannot use cuda:", ordinal, ": ", error.what());
  }
}

}  // namespace

int device_count() {
  int count = 0;
  Driver::get().device_get_count(&count);
  return count;
}

Device& device(int ordinal) { return gpu_at(ordinal); }

std::shared_ptr<Stream> stream(int ordinal, void* handle) {
  return std::make_shared<GpuStream>(gpu_at(ordinal), static_cast<CUstream>(handle));
}

const Framework* work_with(const Framework* framework) {
  return Gpu::framework.exchange(framework);
}

std::shared_ptr<Allocation> adopt(int ordinal, Region region, std::shared_ptr<const void> keeper) {
  return gpu_at(ordinal).buffers().adopt(region, std::move(keeper));
}

void queue_checksum(Region bytes, Sums& sums, Stream& stream) {
  gpu_at(stream.device().ordinal()).launcher().sum(bytes, sums, stream);
}

}  // namespace towline::cuda
