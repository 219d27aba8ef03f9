#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>

// These functions wrap the parts of autograd's engine that StreamerState, HostCopies and
// `deferred_linear` use. Each works on the calling thread's autograd state. The callbacks run on
// the threads of a backward pass.

namespace towline {

/// Returns the id of the backward pass that this thread is working for, if there is one.
std::optional<int> current_backward();

/// Has autograd call `callback` when the current backward pass has succeeded. The result expires
/// when the pass ends, whether or not it succeeded.
std::weak_ptr<void> at_backward_end(std::function<void()> callback);

/// Returns true if a hook of the program's runs once the gradient of `leaf` has been accumulated.
bool has_post_accumulate_hook(const at::Tensor& leaf);
/// Gives `has_post_accumulate_hook` a test for a leaf whose only hooks are Towline's. The Python
/// bindings call this as they are loaded, since only they can look among Python's hooks.
void recognise_own_hooks(bool (*are_all_ours)(const at::Tensor& leaf));

/// Returns the sequence number that this thread's next autograd node will get.
uint64_t next_node_number();

/// Makes autograd call `inside` before each node on `device` that leads to `outputs`, and that this
/// thread made with a sequence number of `first` or more. Autograd calls `beyond` before the
/// earlier nodes that feed those nodes, unless they have been hooked already.
void hook_nodes(at::TensorList outputs, uint64_t first, c10::Device device,
                std::function<void()> inside, std::function<void()> beyond);

}  // namespace towline
