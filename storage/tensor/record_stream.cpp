#include <ATen/ops/record_stream_ops.h>
#include <torch/library.h>

#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/movable_storage.hpp>
#include <towline/storage/tensor/record_stream.hpp>
#include <towline/storage/tensor/storages.hpp>

namespace towline {
namespace {

void record_any_stream(c10::DispatchKeySet keys, at::Tensor& tensor, c10::Stream stream) {
  if (tensor.is_cuda() && stream.device().is_cuda() && tensor.has_storage()) {
    if (MovableStorage* movable = movable_storage_of(tensor)) {
      return movable->note_stream(to_stream(stream));
    }
    if (is_held_through_owner(tensor.storage())) {
      return keep_for_stream(tensor.storage(), to_stream(stream));
    }
  }
  const c10::DispatchKeySet rest(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  at::_ops::record_stream::redispatch(keys & rest, tensor, stream);
}

}  // namespace

void hook_record_stream() {
  // Every call passes the BackendSelect key on its way to a backend, and PyTorch has no kernel
  // there for this operator. The library is never destroyed, since that would undo the
  // registration.
  [[maybe_unused]] static const torch::Library* const kRegistration = [] {
    auto* library = new torch::Library(torch::Library::IMPL, "aten",
                                       c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
    library->impl("record_stream", TORCH_FN(record_any_stream));
    return library;
  }();
}

}  // namespace towline
