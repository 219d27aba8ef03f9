#pragma once

#include <ATen/core/Tensor.h>

#include <towline/engine/offload/work_queue.hpp>

namespace towline {

/// Computes `at::linear`. Its backward puts the work for the weight's gradient in `queue`, and that
/// work adds to the weight's `grad` later. The work does not need the weight's values. It throws if
/// the input has been changed in place in the meantime.
///
/// The gradient is computed at once when autograd must see it. That is the case if the queue is
/// disabled, if the weight is neither a leaf nor a leaf's transpose, if the leaf has hooks, if the
/// input is a streamed weight, or if the backward pass chooses its inputs or makes a graph.
at::Tensor deferred_linear(const at::Tensor& input, const at::Tensor& weight,
                           const std::optional<at::Tensor>& bias, std::shared_ptr<WorkQueue> queue);

/// Returns true while some queue still holds a part of the weight's gradient.
bool awaits_gradient(const at::Tensor& weight);

}  // namespace towline
