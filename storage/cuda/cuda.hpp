#pragma once

#include <towline/storage/memory/device.hpp>

// CUDA's GPUs as Devices. The driver is loaded on first use. Any thread may call these.

namespace towline::cuda {

/// How many GPUs this process sees. Throws, saying why, if there is no driver to ask.
int device_count();

/// Uses the GPU's primary context, as PyTorch does. Throws ResourceError, saying why, when the
/// machine has no such GPU or no driver, or this build has no CUDA.
/// The first call for a GPU loads the kernel, which waits for the GPU's work.
Device& device(int ordinal);

/// A `cudaStream_t` of the caller's, which must outlast what is queued on it through the result.
std::shared_ptr<Stream> stream(int ordinal, void* handle);

/// What a tensor library lends to this layer.
struct Framework {
  void* (*current_stream)(int ordinal);
  /// From its caching allocator, for the current stream. The result owns the memory.
  std::shared_ptr<void> (*allocate)(int ordinal, uint64_t size);
  /// Gives the memory that it has cached back to the driver.
  void (*empty_cache)();
};

/// `framework` is never destroyed. Without one, the current stream is the legacy default stream,
/// and scratch memory is like any other. Returns the one before.
const Framework* work_with(const Framework* framework);

/// Describes GPU memory that `keeper` keeps in place.
///
/// Where that is part of a `cudaMalloc` buffer, the result is the whole buffer, and the same for as
/// long as the buffer's id is. So registrations outlast the tensors that an allocator cuts from it.
/// Memory that can be remapped behind its address, such as expandable segments, is described anew.
std::shared_ptr<Allocation> adopt(int ordinal, Region region, std::shared_ptr<const void> keeper);

}  // namespace towline::cuda
