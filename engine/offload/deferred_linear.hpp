#pragma once

#include <ATen/core/Tensor.h>

#include <towline/engine/offload/work_queue.hpp>

namespace towline {

/// `at::linear`, whose backward leaves the weight's gradient in `queue`, to be added to its `grad`
/// later. That work does not need the weight's values. It throws if the input has been changed in
/// place meanwhile.
///
/// The gradient is made at once when autograd must see it: if the queue is disabled, if the weight
/// is neither a leaf nor a leaf's transpose, if that has hooks, if the input is a streamed weight,
/// or if the backward pass chooses its inputs or makes a graph.
at::Tensor deferred_linear(const at::Tensor& input, const at::Tensor& weight,
                           const std::optional<at::Tensor>& bias, std::shared_ptr<WorkQueue> queue);

/// Whether some queue still holds a part of the weight's gradient.
bool awaits_gradient(const at::Tensor& weight);

}  // namespace towline
