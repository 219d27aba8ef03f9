// Loaded before PyTorch's own CUDA library, this tells autograd that the stand-in driver's GPU is
// in use. A backward pass can then go through CUDA tensors. `emulated_gpu.py` loads it, and calls
// it on the thread that runs an operator.

#include <ATen/detail/CUDAHooksInterface.h>
#include <cuda.h>

#include <cstdlib>

#include "controls.hpp"

namespace {

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
};

[[maybe_unused]] const bool kRegistered = [] {
  at::CUDAHooksRegistry()->Register(
      "CUDAHooks", [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); },
      c10::REGISTRY_PREFERRED);
  return true;
}();

}  // namespace

/// Waits for the first GPU's default stream.
extern "C" [[gnu::visibility("default")]] void towline_wait_for_gpu() {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  CUcontext context = nullptr;
  cuThreadExchangeStreamCaptureMode(&mode);
  cuDevicePrimaryCtxRetain(&context, 0);
  cuCtxPushCurrent(context);
  if (cuStreamSynchronize(nullptr) != CUDA_SUCCESS) std::abort();
  cuCtxPopCurrent(&context);
  cuThreadExchangeStreamCaptureMode(&mode);
}

/// Returns where the CPU finds bytes that a GPU reaches.
extern "C" [[gnu::visibility("default")]] void* towline_resolve(const void* address,
                                                                uint64_t size) {
  return towline_driver_controls()->resolve(address, size);
}
