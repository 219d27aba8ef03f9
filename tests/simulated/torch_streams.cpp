// Loaded beside the stand-in driver, this answers PyTorch's questions about CUDA streams in place
// of PyTorch's own CUDA library. Tensors can then be on that driver's GPUs, though no operator runs
// there.

#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

thread_local void* current = nullptr;

struct Streams final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return {c10::kCUDA, 0}; }

  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::UNSAFE, device, reinterpret_cast<c10::StreamId>(current));
  }

  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return reinterpret_cast<void*>(stream.id());  // NOLINT(performance-no-int-to-ptr)
  }
};

const Streams kStreams;
const c10::impl::DeviceGuardImplRegistrar kRegistered(c10::kCUDA, &kStreams);

}  // namespace

/// Makes a stream of the driver's this thread's current one.
extern "C" [[gnu::visibility("default")]] void towline_use_stream(void* handle) {
  current = handle;
}
