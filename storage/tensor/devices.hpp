#pragma once

#include <towline/storage/memory/device.hpp>
#include <towline/storage/tensor/tensors.hpp>

// These functions convert between PyTorch's devices and Towline's. After the first conversion of a
// GPU, Towline uses PyTorch's current stream for each thread, and PyTorch's allocator for scratch
// memory.

namespace towline {

/// Returns Towline's device, or null for the CPU. Throws for a device that is not CUDA's, or that
/// cannot be used.
Device* to_device(c10::Device device);
c10::Device to_torch(const Device* device);

/// Wraps a PyTorch stream for `Event::record` and `Event::wait_on`.
std::shared_ptr<Stream> to_stream(c10::Stream stream);

/// Gives this thread a current stream on the device that is not the program's default one.
void use_side_stream(const Device& device);

/// Returns the device that holds the tensors, ignoring those on `meta`. The result is null for the
/// CPU, or if all are on `meta`. Throws InvalidArgumentError if the tensors are on several devices.
Device* device_of(const NamedTensors& tensors);

}  // namespace towline
