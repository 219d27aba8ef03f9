#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <towline/common/error.hpp>
#include <towline/storage/cuda/cuda.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/storages.hpp>

namespace towline {
namespace {

// CUDA is reached through PyTorch's device guard, so that Towline links to none of PyTorch's CUDA
// libraries.
const c10::impl::DeviceGuardImplInterface& cuda_guard() {
  if (!c10::impl::hasDeviceGuardImpl(c10::kCUDA)) throw ResourceError("this PyTorch has no CUDA");
  return *c10::impl::getDeviceGuardImpl(c10::kCUDA);
}

c10::Device gpu_at(int ordinal) { return {c10::kCUDA, static_cast<c10::DeviceIndex>(ordinal)}; }

void* current_cuda_stream(int ordinal) {
  return cuda_guard().getStreamNativeHandle(cuda_guard().getStream(gpu_at(ordinal)));
}

std::shared_ptr<void> allocate_cached(int ordinal, uint64_t size) try {
  const c10::DeviceGuard guard(gpu_at(ordinal));
  const auto made = std::make_shared<c10::DataPtr>(c10::GetAllocator(c10::kCUDA)->allocate(size));
  return {made, made->get()};
} catch (const c10::Error& error) {
  throw ResourceError(error.what_without_backtrace());
}

void empty_cache() {
  static_cast<void>(attempt([] { c10::getDeviceAllocator(c10::kCUDA)->emptyCache(); }));
}

constexpr cuda::Framework kPyTorch{current_cuda_stream, allocate_cached, empty_cache};

}  // namespace

Device* to_device(c10::Device device) {
  if (device.is_cpu()) return nullptr;
  if (!device.is_cuda()) {
    throw InvalidArgumentError("the device ", device.str(), " is neither the CPU nor CUDA's");
  }
  cuda::work_with(&kPyTorch);
  hook_record_stream();
  return &cuda::device((device.has_index() ? device : cuda_guard().getDevice()).index());
}

c10::Device to_torch(const Device* device) {
  return device != nullptr ? gpu_at(device->ordinal()) : c10::Device(c10::kCPU);
}

std::shared_ptr<Stream> to_stream(c10::Stream stream) {
  const Device* device = to_device(stream.device());
  if (device == nullptr) throw InvalidArgumentError("expected a CUDA stream, not the CPU's");
  return cuda::stream(device->ordinal(), cuda_guard().getStreamNativeHandle(stream));
}

void use_side_stream(const Device& device) {
  cuda_guard().setDevice(to_torch(&device));
  cuda_guard().exchangeStream(
      cuda_guard().getStreamFromGlobalPool(to_torch(&device), /*isHighPriority=*/true));
}

Device* device_of(const NamedTensors& tensors) {
  const NamedTensors::value_type* first = nullptr;
  for (const auto& named : tensors) {
    if (!named.second.defined() || named.second.is_meta()) continue;
    if (first == nullptr) first = &named;
    if (named.second.device() == first->second.device()) continue;
    throw InvalidArgumentError("tensor ", quote(first->first), " is on ",
                               first->second.device().str(), " and ", quote(named.first), " on ",
                               named.second.device().str(), " (say which `device` is wanted)");
  }
  return first != nullptr ? to_device(first->second.device()) : nullptr;
}

}  // namespace towline
