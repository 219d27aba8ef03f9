#pragma once

#include <towline/storage/memory/device.hpp>

// This header presents CUDA's GPUs as Devices. The driver is loaded on first use. Any thread may
// call these functions.

namespace towline::cuda {

/// Returns how many GPUs this process sees. Throws, saying why, if there is no driver to ask.
int device_count();

/// Returns a GPU, which uses its primary context as PyTorch does. Throws ResourceError, saying why,
/// if the machine has no such GPU or no driver, or this build has no CUDA. The first call for a GPU
/// loads the kernels, which waits for the GPU's work.
Device& device(int ordinal);

/// Wraps the caller's `cudaStream_t`, which must outlast the work that is queued through the
/// result.
std::shared_ptr<Stream> stream(int ordinal, void* handle);

/// The functions that a tensor library, such as PyTorch, provides to this layer.
struct Framework {
  void* (*current_stream)(int ordinal);
  /// Allocates from the library's caching allocator, for the current stream. The result owns the
  /// memory.
  std::shared_ptr<void> (*allocate)(int ordinal, uint64_t size);
  /// Gives the memory that the library has cached back to the driver.
  void (*empty_cache)();
};

/// Installs `framework`, which must never be destroyed, and returns the previous one. Without a
/// framework, the current stream is the legacy default stream, and scratch memory is allocated like
/// any other.
const Framework* work_with(const Framework* framework);

/// Describes GPU memory that `keeper` keeps in place.
///
/// If the memory is part of a `cudaMalloc` buffer, the result describes the whole buffer, and stays
/// the same object for as long as the buffer keeps its id. Registrations therefore outlast the
/// tensors that an allocator cuts from the buffer. For memory from cuMemCreate, such as expandable
/// segments, the same holds of the mappings that it lies on.
std::shared_ptr<Allocation> adopt(int ordinal, Region region, std::shared_ptr<const void> keeper);

}  // namespace towline::cuda
