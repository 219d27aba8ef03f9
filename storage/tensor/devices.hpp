#pragma once

#include <towline/storage/memory/device.hpp>
#include <towline/storage/tensor/tensors.hpp>

// The bridge between PyTorch's devices and Towline's. From a device's first use here on, a thread's
// current stream on it is PyTorch's, and so is its scratch memory.

namespace towline {

/// Null for the CPU. Throws for a device that is not CUDA's, or cannot be used.
Device* to_device(c10::Device device);
c10::Device to_torch(const Device* device);

/// For `Event::record` and `Event::wait_on`.
std::shared_ptr<Stream> to_stream(c10::Stream stream);

/// Gives this thread a current stream on the device that is not the program's default one.
void use_side_stream(const Device& device);

/// The one that holds the tensors, leaving out those on `meta`; null for the CPU, or if that is
/// all. Throws InvalidArgumentError if they are on several.
Device* device_of(const NamedTensors& tensors);

}  // namespace towline
