#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>

// What the streamer needs of autograd.

namespace towline {

/// The number of the backward pass that this thread is working for, if any.
std::optional<int> current_backward();

/// Calls `callback` when that pass has ended well. The result expires when it has ended in any way.
std::weak_ptr<void> at_backward_end(std::function<void()> callback);

/// The number that this thread's next autograd node gets.
uint64_t next_node_number();

/// Makes autograd call `inside` before each node on `device` that leads to `outputs`, and that this
/// thread has made from number `first` on. Before the earlier nodes that feed those, it calls
/// `beyond`, unless they have been hooked already.
void hook_nodes(at::TensorList outputs, uint64_t first, c10::Device device,
                std::function<void()> inside, std::function<void()> beyond);

}  // namespace towline
