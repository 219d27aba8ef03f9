#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <bit>
#include <cstring>

#include <towline/common/error.hpp>
#include <towline/engine/reload/tensor_changes.hpp>
#include <towline/storage/cuda/queue_checksum.hpp>
#include <towline/storage/memory/checksum.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/tensors.hpp>

namespace towline {
namespace {

c10::ScalarType integer_as_wide_as(const at::Tensor& tensor) {
  const int64_t size = tensor.element_size();
  return size == 1 ? at::kByte : size == 2 ? at::kShort : size == 4 ? at::kInt : at::kLong;
}

}  // namespace

uint64_t TensorChecksummer::checksum(const TensorSet& tensors) {
  Checksum sum;
  const Memory& memory = tensors.memory();
  Memory::Locator locator(memory);
  for (const Layout::Extent& extent : tensors.layout().extents()) {
    locator.each_part(extent.region, [&](std::span<std::byte> part) {
      Device* device = memory.spans()[locator.index()].owner->device();
      if (device == nullptr) return sum.add(part);
      std::shared_ptr<Stream>& stream = streams_[device];
      if (!stream) stream = device->make_stream();
      if (!pinned_) pinned_ = Allocation::create(sizeof(cuda::Sums), Location::pinned(*device));
      cuda::Sums& sums = *reinterpret_cast<cuda::Sums*>(pinned_->data());
      sums = {};
      const std::shared_ptr<void> drained(nullptr, [&](void* /*nothing*/) { stream->drain(); });
      cuda::queue_checksum({reinterpret_cast<uintptr_t>(part.data()), part.size()}, sums, *stream);
      stream->mark()->wait();
      sum.add(std::as_bytes(std::span(sums)));
    });
  }
  return sum.value();
}

bool assign_cast_changes(std::span<const ChangeBlock> blocks, DType dtype,
                         const at::Tensor& tensor) {
  const c10::InferenceMode any_tensor;
  const uint64_t width = dtype.size();
  const at::Tensor bits = tensor.view(integer_as_wide_as(tensor));
  Device* device = to_device(tensor.device());
  const std::shared_ptr<void> drained(nullptr, [&](void* /*nothing*/) {
    if (device != nullptr) device->current_stream()->drain();
  });
  std::vector<Change> changes;
  for (const ChangeBlock& block : blocks) {
    if (block.width != width || block.values != ChangeValues::kNewBits) {
      throw FormatError("a list of changes does not fit the tensor that it is for");
    }
    decode_changes(block, tensor.numel() * width, changes);
    const at::Tensor places = at::empty({std::ssize(changes)}, at::kLong);
    const at::Tensor values = at::empty({std::ssize(changes)}, to_scalar_type(dtype));
    auto* place = places.mutable_data_ptr<int64_t>();
    auto* value = static_cast<std::byte*>(values.mutable_data_ptr());
    for (const Change& change : changes) {
      *place++ = static_cast<int64_t>(change.offset >> std::countr_zero(width));
      std::memcpy(value, &change.value, width);
      value += width;
    }
    if (values.to(at::kDouble).isnan().any().item<bool>()) return false;
    // The cast runs on the tensor's device, as that of a dense read does.
    const at::Tensor cast = values.to(tensor.device()).to(tensor.scalar_type());
    bits.put_(places.to(tensor.device()), cast.view(bits.scalar_type()));
  }
  if (device != nullptr) device->current_stream()->mark()->wait();
  return true;
}

}  // namespace towline
