// Tests of PyTorch's CUDA tensors on the stand-in driver. No operator can run there, so values are
// read by copying them back. tests/python/test_gpu.py runs real models where there is a GPU.

#include <ATen/ops/equal.h>
#include <torch/library.h>

#include <thread>

#include <towline/storage/tensor/arena.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/device_write_detector.hpp>

#include "support/backend_test.hpp"
#include "support/device_values.hpp"

namespace towline::test {
namespace {

class DeviceTensors : public TorchDeviceTest {
 protected:
  /// Makes a tensor as PyTorch's allocator would, in part of a buffer and with a deleter of its
  /// own.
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

TEST_F(DeviceTensors, AChecksumOnTheDeviceCoversEachOfItsBytesAndNoOther) {
  const auto buffer = test_device()->allocate(kMiB);
  const auto stream = test_device()->make_stream();
  const Region bytes{buffer->region().start + 3, 100'000};
  DeviceWriteDetector change;
  for (const uint64_t at : {0, 2, 3, 15, 16, 24, 50'001, 99'999, 100'000, 100'002, 100'003}) {
    change.begin(bytes, stream);
    const auto entered = test_device()->enter();
    driver_controls().launch(stream->handle(), [byte = buffer->data() + at] {
      *driver_controls().resolve(byte, 1) ^= std::byte{0x80};
    });
    change.end();
    EXPECT_EQ(change.take(), at >= 3 && at < 100'003) << at;
  }
}

TEST_F(DeviceTensors, AWriteOnAnotherStreamComesAfterTheFirstChecksum) {
  const auto buffer = test_device()->allocate(kMiB);
  const auto checker = test_device()->make_stream();
  const auto writer = test_device()->make_stream();
  const auto entered = test_device()->enter();
  const Event released;
  const Event written;
  driver_controls().launch(checker->handle(), [released] { released.wait(); });
  DeviceWriteDetector change;
  use_stream_(writer->handle());
  change.begin(buffer->region(), checker);
  use_stream_(nullptr);
  driver_controls().launch(writer->handle(), [written, byte = buffer->data()] {
    *driver_controls().resolve(byte, 1) ^= std::byte{0x80};
    written.set();
  });
  EXPECT_ERROR(written.wait(50ms), TimeoutError, "");
  released.set();
  written.wait();
  EXPECT_TRUE(change.differs_from_start(buffer->region()));
}

TEST_F(DeviceTensors, RecordStreamKeepsMemoryUntilThatStreamHasFinished) {
  Device* device = to_device(kGpu);
  for (const Location where : {Location::on(device), Location::scratch(device)}) {
    at::Tensor tensor = Arena::pack({{"t", values(0)}}, where)["t"];
    const std::weak_ptr<Allocation> memory = borrow(tensor).memory().spans()[0].owner;
    const auto stream = test_device()->make_stream();
    tensor.record_stream(to_torch_stream(*stream));
    EXPECT_EQ(borrow(tensor).memory().spans()[0].owner, memory.lock());
    const Event released;
    {
      const auto entered = test_device()->enter();
      driver_controls().launch(stream->handle(), [released] { released.wait(); });
    }
    tensor.reset();
    std::this_thread::sleep_for(50ms);
    EXPECT_FALSE(memory.expired());
    released.set();
    EXPECT_TRUE(eventually([&] { return memory.expired(); }));
  }
}

TEST_F(DeviceTensors, RecordStreamOfAnotherTensorIsLeftToPyTorch) {
  static int calls = 0;
  torch::Library library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library.impl("record_stream", [](at::Tensor& /*tensor*/, c10::Stream /*stream*/) { ++calls; });
  const auto buffer = to_device(kGpu)->allocate(kMiB);
  const int before = calls;
  foreign_tensor(*buffer).record_stream(to_torch_stream(*test_device()->current_stream()));
  EXPECT_EQ(calls, before + 1);
}

}  // namespace
}  // namespace towline::test
