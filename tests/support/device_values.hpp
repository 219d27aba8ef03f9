#pragma once

#include <ATen/ops/arange.h>

#include <towline/storage/tensor/arena.hpp>
#include <towline/storage/tensor/devices.hpp>

#include "support/device_test.hpp"

// These helpers are for PyTorch's CUDA tensors on the stand-in driver, where no operator can run.

namespace towline::test {

inline const c10::Device kGpu(c10::kCUDA, 0);

inline at::Tensor on_cpu(const at::Tensor& tensor) {
  return Arena::pack({{"t", tensor}}, Location())["t"];
}

inline at::Tensor values(int64_t first) { return at::arange(first, first + 12).view({3, 4}); }

/// Returns the stream under the number that the stand-in for PyTorch's streams gives it.
inline c10::Stream to_torch_stream(const Stream& stream) {
  return c10::Stream(c10::Stream::UNSAFE, kGpu, reinterpret_cast<c10::StreamId>(stream.handle()));
}

/// Replaces PyTorch's allocator, which needs CUDA's runtime.
class StandInAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    using Held = std::shared_ptr<Allocation>;
    auto* held = new Held(Allocation::create(size, test_location()));
    return {(*held)->data(), held, [](void* own) { delete static_cast<Held*>(own); }, kGpu};
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*size*/) const override { FAIL(); }
};

/// A test in which PyTorch has streams and an allocator on the stand-in driver.
class TorchDeviceTest : public MemoryTest {
 protected:
  void SetUp() override {
    REQUIRE_MEMORY("standin");
    use_stream_ = reinterpret_cast<void (*)(void*)>(
        find_in_stand_in("libtorch_streams.so", "towline_use_stream"));
    ASSERT_NE(use_stream_, nullptr);
    static StandInAllocator allocator;
    c10::SetAllocator(c10::kCUDA, &allocator);
    to_device(kGpu);  // From this call on, Towline asks PyTorch for the current stream.
  }

  /// Makes a stream of the driver's this thread's current one.
  void (*use_stream_)(void*) = nullptr;
};

}  // namespace towline::test
