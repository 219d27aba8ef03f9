// PyTorch's CUDA tensors, on the stand-in driver. No operator can run there, so values are read by
// copying them back. tests/python/test_gpu.py runs real models, where there is a GPU.

#include <ATen/ops/equal.h>

#include <towline/storage/tensor/arena.hpp>
#include <towline/storage/tensor/borrow.hpp>

#include "support/backend_test.hpp"
#include "support/device_values.hpp"

namespace towline::test {
namespace {

class DeviceTensors : public TorchDeviceTest {
 protected:
  /// As PyTorch's allocator would make it: part of a buffer, with a deleter of its own.
  at::Tensor foreign_tensor(const Allocation& buffer) {
    c10::DataPtr pointer(buffer.data() + 512, this, count_free, kGpu);
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(c10::Storage::use_byte_size_t{}, 96, std::move(pointer)),
        c10::DispatchKeySet(c10::DispatchKey::CUDA), caffe2::TypeMeta::Make<int64_t>());
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous({3, 4});
    return tensor;
  }

  static void count_free(void* self) { ++static_cast<DeviceTensors*>(self)->frees_; }

  int frees_ = 0;
};

TEST_F(DeviceTensors, AnArenaIsWhereItsTensorsWereUnlessToldOtherwise) {
  const at::Tensor transposed = values(0).t();
  const Arena there =
      Arena::pack({{"a", transposed}, {"tied", transposed}, {"none", values(0).slice(0, 0, 0)}},
                  Location::on(to_device(kGpu)));
  const Arena again = Arena::pack(there.tensors());
  for (const auto& [name, tensor] : again.tensors()) EXPECT_EQ(tensor.device(), kGpu);
  EXPECT_EQ(again["a"].data_ptr(), again["tied"].data_ptr());
  EXPECT_TRUE(at::equal(on_cpu(again["a"]), transposed));
  EXPECT_TRUE(borrow(again["none"]).memory().on_device());
  EXPECT_ERROR(Arena::pack({{"a", there["a"]}, {"b", transposed}}), InvalidArgumentError,
               "'a' is on cuda:0 and 'b' on cpu");
}

TEST_F(DeviceTensors, AnAllocatorsTensorIsHeldWithItsOwnPointerAndOrderedOnItsStream) {
  const auto buffer = test_device()->allocate(kMiB);
  const Agent owner(options_for("tcp"));
  const Grant grant = owner.expose("w", borrow(values(5)));
  const Peer peer = Agent(options_for("tcp")).connect(owner.address());
  const auto stream = test_device()->make_stream();
  const Event released;
  {
    const auto entered = test_device()->enter();
    driver_controls().launch(stream->handle(), [released] { released.wait(); });
  }

  at::Tensor tensor = foreign_tensor(*buffer);
  use_stream_(stream->handle());
  const Transfer read = peer.read("w", borrow(tensor));
  use_stream_(nullptr);
  EXPECT_EQ(tensor.storage().data_ptr().get_deleter(), count_free) << "record_stream needs that";
  tensor.reset();
  EXPECT_ERROR(read.wait(50ms), TimeoutError, "");
  EXPECT_EQ(frees_, 0);
  released.set();
  read.wait();
  EXPECT_EQ(frees_, 1);
  EXPECT_TRUE(at::equal(on_cpu(foreign_tensor(*buffer)), values(5)));
}

}  // namespace
}  // namespace towline::test
