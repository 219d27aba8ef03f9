#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include <towline/storage/memory/allocation.hpp>

namespace towline {

/// Returns true if the CPU can reach the tensor's bytes where they lie. A GPU's tensor is such a
/// one when it lies in Towline's pinned memory. For a streamed weight, asking counts as a write.
bool is_in_host_memory(const at::Tensor& tensor);

/// Owns the host memory in which one model trains: that of its gradients, and of copies of the
/// weights that are on a GPU. The memory is pinned, and is used again in each step.
///
/// The Python package calls `move_gradient` from a parameter's hook, on a thread that runs backward
/// or deferred work. It calls `views` on the thread that steps an optimiser.
class HostCopies : public std::enable_shared_from_this<HostCopies> {
 public:
  /// Moves the parameter's gradient to host memory, in the order of the current stream. The
  /// gradient is still a tensor of the parameter's device, so autograd adds to it where it lies.
  /// If the program has hooks on the parameter too, the gradient moves after they have run.
  ///
  /// A gradient stays where it is if it is sparse or part of a graph. So does one that the program
  /// holds too, such as a view of a flat buffer, since the holder expects to see later sums.
  void move_gradient(const at::Tensor& parameter);

  /// Returns a CPU tensor for each tensor, once the current streams have done their work. It shares
  /// the bytes of a tensor that is in host memory, and is otherwise a copy. Aliases stay aliases.
  std::vector<at::Tensor> views(const std::vector<at::Tensor>& tensors);

 private:
  using Buffers = std::unordered_map<const c10::TensorImpl*, std::shared_ptr<Allocation>>;

  /// A parameter whose gradient was not moved in its own hook, and that hook's stream.
  struct Retry {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> parameter;
    c10::Stream stream;
  };

  bool try_to_move(const at::Tensor& parameter);
  void retry();
  std::shared_ptr<Allocation> buffer_for(const at::Tensor& tensor, uint64_t size, Buffers& buffers);

  /// This guards the members below. No tensor is used under it, since that may need Python's lock.
  std::mutex mutex_;
  Buffers gradients_;
  Buffers weights_;
  std::optional<Retry> retry_;
};

}  // namespace towline
