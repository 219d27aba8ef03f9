#include <ATen/ExpandUtils.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/variable.h>

#include <array>
#include <utility>

#include <towline/common/error.hpp>
#include <towline/engine/offload/training/backward.hpp>
#include <towline/engine/offload/training/host_copies.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/storages.hpp>
#include <towline/storage/tensor/tensor_state.hpp>

namespace towline {
namespace {

c10::Stream current_stream(const at::Tensor& tensor) {
  return c10::impl::VirtualGuardImpl(tensor.device().type()).getStream(tensor.device());
}

/// Returns a storage that keeps `owner` alive. PyTorch sees it as being on `device`.
c10::Storage storage_in(const std::shared_ptr<Allocation>& owner, void* data, uint64_t size,
                        const Device* device) {
  return {c10::Storage::use_byte_size_t{}, size, pointer_through(owner, data, device)};
}

at::Tensor tensor_in(c10::Storage storage, const at::Tensor& like, at::IntArrayRef strides,
                     int64_t offset) {
  const c10::DispatchKey backend =
      storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA;
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(backend), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), strides, offset);
  return tensor;
}

/// Returns true if nobody could tell that the parameter's `gradient` had been replaced by a copy.
bool is_only_the_parameters(const at::Tensor& gradient) {
  if (!torch::autograd::impl::is_tensor_stealable(gradient)) return false;
  // Adding to a gradient raises its version. So one at version 0 is new, and only autograd, which
  // is about to let go, can share its storage.
  if (version_of(gradient) == 0) return true;
  // A storage that Python has ever seen keeps its Python object, which counts as a user.
  const c10::Storage& storage = gradient.storage();
  const bool has_idle_object = storage.unsafeGetStorageImpl()->pyobj_slot()->has_unique_reference();
  return storage.use_count() == (has_idle_object ? 2 : 1);
}

}  // namespace

bool is_in_host_memory(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return true;
  // Memory from one of PyTorch's allocators is the device's own.
  return tensor.is_cuda() && is_plain(tensor) && tensor.storage().allocator() == nullptr &&
         ResizeLock().add(tensor.storage())->device() == nullptr;
}

void HostCopies::move_gradient(const at::Tensor& parameter) {
  retry();
  if (!current_backward()) {
    try_to_move(parameter);
    return;
  }
  if (!has_post_accumulate_hook(parameter) && try_to_move(parameter)) return;
  // The program's hooks may yet free or replace the gradient, and autograd may still hold it, as it
  // does a tied weight's sum. Both are over by the next parameter's hook, or the end of the pass.
  Retry later{decltype(Retry::parameter)(parameter.getIntrusivePtr()), current_stream(parameter)};
  at_backward_end([self = shared_from_this()] { self->retry(); });
  const std::scoped_lock lock(mutex_);
  retry_ = std::move(later);
}

void HostCopies::retry() {
  std::unique_lock lock(mutex_);
  const std::optional<Retry> waiting = std::exchange(retry_, std::nullopt);
  lock.unlock();
  if (!waiting) return;
  const at::Tensor parameter(waiting->parameter.lock());
  // A copy on another stream would not be ordered with the gradient's making and freeing.
  if (parameter.defined() && current_stream(parameter) == waiting->stream) try_to_move(parameter);
}

/// Returns false if the gradient stays where it is only because something else holds it.
bool HostCopies::try_to_move(const at::Tensor& parameter) {
  at::Tensor& gradient = parameter.mutable_grad();
  if (!gradient.defined() || gradient.requires_grad() || !is_plain(gradient) ||
      gradient.numel() == 0 || !(gradient.is_cpu() || gradient.is_cuda())) {
    return true;
  }
  const void* data = gradient.const_data_ptr();
  {
    const std::scoped_lock lock(mutex_);
    const auto found = gradients_.find(parameter.unsafeGetTensorImpl());
    if (found != gradients_.end() && found->second && found->second->data() == data) return true;
  }
  if (!is_only_the_parameters(gradient)) return false;

  const std::shared_ptr<Allocation> buffer = buffer_for(parameter, gradient.nbytes(), gradients_);
  const at::Tensor moved = tensor_in(
      storage_in(buffer, buffer->data(), buffer->size(), to_device(gradient.device())), gradient,
      gradient.is_non_overlapping_and_dense()
          ? gradient.strides().vec()
          : at::infer_dense_strides(gradient.sizes(), gradient.strides()),
      0);
  const at::NoGradGuard no_graph;
  moved.copy_(gradient, /*non_blocking=*/true);
  gradient = moved;
  return true;
}

/// Returns the memory that `tensor` had in `buffers` last time, unless a storage still uses it, as
/// that of a gradient which the program has kept does.
std::shared_ptr<Allocation> HostCopies::buffer_for(const at::Tensor& tensor, uint64_t size,
                                                   Buffers& buffers) {
  Device* device = to_device(tensor.device());
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Allocation>& buffer = buffers[tensor.unsafeGetTensorImpl()];
  if (buffer && buffer.use_count() == 1 && buffer->size() == size) return buffer;
  attempt([&] {
    buffer = Allocation::create(size, device != nullptr ? Location::pinned(*device) : Location());
  })
      .within("there is no host memory in which to train a parameter")
      .check();
  return buffer;
}

std::vector<at::Tensor> HostCopies::views(const std::vector<at::Tensor>& tensors) {
  std::vector<std::shared_ptr<Stream>> streams;
  std::unordered_map<const c10::StorageImpl*, c10::Storage> on_host;
  std::vector<at::Tensor> made;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_cpu()) {
      made.push_back(tensor.detach());
      continue;
    }
    const std::shared_ptr<Stream> stream = to_device(tensor.device())->current_stream();
    add_stream(streams, stream);
    const c10::Storage& storage = tensor.storage();
    c10::Storage& seen = on_host[storage.unsafeGetStorageImpl()];
    if (!seen && is_in_host_memory(tensor)) {
      seen =
          storage_in(ResizeLock().add(storage), storage.mutable_data(), storage.nbytes(), nullptr);
    } else if (!seen) {
      const std::shared_ptr<Allocation> copy = buffer_for(tensor, storage.nbytes(), weights_);
      const Run run{reinterpret_cast<uintptr_t>(storage.data()), copy->region().start,
                    copy->size()};
      if (copy->size() != 0) stream->copy(std::array{run});
      seen = storage_in(copy, copy->data(), copy->size(), nullptr);
    }
    made.push_back(tensor_in(seen, tensor, tensor.strides(), tensor.storage_offset()));
  }
  for (const std::shared_ptr<Stream>& stream : streams) stream->mark()->wait();
  return made;
}

}  // namespace towline
