#include <ATen/core/grad_mode.h>
#include <ATen/ops/linear.h>
#include <c10/core/Event.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <mutex>

#include <towline/common/error.hpp>
#include <towline/engine/offload/deferred_linear.hpp>
#include <towline/engine/offload/training/backward.hpp>
#include <towline/storage/tensor/movable_storage.hpp>
#include <towline/storage/tensor/tensor_state.hpp>

namespace towline {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// The leaf that receives a weight's gradient, and the queue in which the work waits.
struct GradientTarget final : torch::CustomClassHolder {
  at::Tensor leaf;
  bool transposed = false;
  std::shared_ptr<WorkQueue> queue;

  bool can_wait(const at::Tensor& input) const {
    const auto* chosen_inputs = torch::autograd::get_current_graph_task_exec_info();
    if (!queue->enabled() || at::GradMode::is_enabled() ||
        (chosen_inputs != nullptr && !chosen_inputs->empty())) {
      return false;
    }
    // An input that is itself a streamed weight would be gone by the time that the work ran.
    if (is_movable(input)) return false;
    const auto node = torch::autograd::impl::grad_accumulator(leaf);
    return node && node->tensor_pre_hooks().empty() && node->pre_hooks().empty() &&
           node->post_hooks().empty() && !has_post_accumulate_hook(leaf);
  }
};

bool is_transpose(const at::Tensor& view, const at::Tensor& base) {
  return base.dim() == 2 && view.storage_offset() == base.storage_offset() &&
         view.dtype() == base.dtype() && view.is_conj() == base.is_conj() &&
         view.size(0) == base.size(1) && view.stride(0) == base.stride(1) &&
         view.size(1) == base.size(0) && view.stride(1) == base.stride(0);
}

/// Computes a weight's gradient. It uses the product that PyTorch chooses for a weight with that
/// memory order, so that the bits are the same.
at::Tensor weight_gradient(const at::Tensor& input, const at::Tensor& gradient, bool row_major) {
  const at::Tensor cast = input.to(gradient.scalar_type()).conj();  // Autocast did this.
  return row_major ? gradient.t().mm(cast) : cast.t().mm(gradient).t();
}

/// The weights that have deferred gradients. A weight appears once for each DeferredGradient.
struct PendingGradients {
  static PendingGradients& get() {
    static PendingGradients& all = *new PendingGradients;
    return all;
  }

  std::mutex mutex;
  std::unordered_multiset<const c10::TensorImpl*> weights;
};

/// The work that computes one weight's gradient. It may run at any time, and on any thread.
class DeferredGradient {
 public:
  DeferredGradient(const GradientTarget& target, const at::Tensor& input,
                   const at::Tensor& gradient, bool row_major)
      : leaf_(target.leaf),
        input_(input.detach()),
        gradient_(gradient.detach()),
        versions_(version_of(input_), version_of(gradient_)),
        stream_(current_stream()),
        transposed_(target.transposed),
        row_major_(row_major) {
    const std::scoped_lock lock(PendingGradients::get().mutex);
    PendingGradients::get().weights.insert(leaf_.unsafeGetTensorImpl());
  }
  ~DeferredGradient() {
    auto& [mutex, weights] = PendingGradients::get();
    const std::scoped_lock lock(mutex);
    weights.erase(weights.find(leaf_.unsafeGetTensorImpl()));
  }

  /// Copies the output's gradient if its memory is shared. This runs at the end of the backward
  /// pass, because a parameter's `grad` may have taken over that memory, and the next pass would
  /// add to it there.
  void copy_shared_gradient() {
    const std::scoped_lock lock(mutex_);
    if (gradient_.storage().use_count() == 1 || version_of(gradient_) != versions_.second) return;
    const c10::StreamGuard guard(stream_);
    gradient_ = gradient_.clone();
    versions_.second = version_of(gradient_);
  }

  void run() {
    const std::scoped_lock lock(mutex_);
    if (versions_ != std::pair(version_of(input_), version_of(gradient_))) {
      throw InvalidArgumentError("a deferred weight gradient is lost: its layer's input, or its ",
                                 "output's gradient, was changed in place (drain the queue first)");
    }
    const c10::InferenceMode ordinary(false);
    const at::NoGradGuard no_graph;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    // The tensors' memory belongs to the stream that they were made on.
    const c10::Stream callers = current_stream();
    const c10::StreamGuard guard(stream_);
    join(callers, stream_);
    const at::Tensor made = weight_gradient(input_, gradient_, row_major_).to(leaf_.scalar_type());
    if (const auto node = torch::autograd::impl::grad_accumulator(leaf_)) {
      (*node)({transposed_ ? made.t() : made.alias()});
    }
    join(stream_, callers);
  }

 private:
  c10::Stream current_stream() const {
    return c10::impl::VirtualGuardImpl(leaf_.device().type()).getStream(leaf_.device());
  }

  static void join(c10::Stream first, c10::Stream then) {
    if (first == then) return;
    c10::Event reached(first.device_type());
    reached.record(first);
    reached.block(then);
  }

  std::mutex mutex_;
  at::Tensor leaf_;
  at::Tensor input_;
  at::Tensor gradient_;
  std::pair<uint32_t, uint32_t> versions_;
  c10::Stream stream_;
  bool transposed_;
  bool row_major_;
};

struct DeferredLinear : torch::autograd::Function<DeferredLinear> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const c10::intrusive_ptr<GradientTarget>& target) {
    context->save_for_backward({input, weight});
    context->saved_data["recipient"] = c10::IValue::make_capsule(target);
    context->saved_data["has_bias"] = bias.has_value();
    return at::linear(input, weight, bias);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto target = c10::static_intrusive_pointer_cast<GradientTarget>(
        context->saved_data["recipient"].toCapsule());
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& input = saved[0];
    const at::Tensor& weight = saved[1];
    const at::Tensor& gradient = gradients[0];

    variable_list results(4);
    if (context->needs_input_grad(0)) {
      results[0] = gradient.mm(weight.to(gradient.scalar_type()).conj());
    }
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
      results[2] = gradient;  // Autograd sums it to the bias's shape.
    }
    if (!context->needs_input_grad(1)) return results;
    if (target->can_wait(input)) {
      const auto work =
          std::make_shared<DeferredGradient>(*target, input, gradient, weight.is_contiguous());
      at_backward_end([weak = std::weak_ptr(work)] {
        if (const auto waiting = weak.lock()) waiting->copy_shared_gradient();
      });
      target->queue->put([work] { work->run(); });
    } else {
      results[1] = weight_gradient(input, gradient, weight.is_contiguous());
    }
    return results;
  }
};

}  // namespace

bool awaits_gradient(const at::Tensor& weight) {
  const std::scoped_lock lock(PendingGradients::get().mutex);
  return PendingGradients::get().weights.contains(weight.unsafeGetTensorImpl());
}

at::Tensor deferred_linear(const at::Tensor& input, const at::Tensor& weight,
                           const std::optional<at::Tensor>& bias,
                           std::shared_ptr<WorkQueue> queue) {
  if (!queue) throw InvalidArgumentError("there is no queue to defer to");
  const bool is_usual = is_plain(input) && is_plain(weight) && (!bias || is_plain(*bias)) &&
                        input.dim() > 0 && input.numel() > 0 && weight.dim() == 2;
  if (!is_usual || !at::GradMode::is_enabled() || !weight.requires_grad()) {
    return at::linear(input, weight, bias);
  }
  const auto target = c10::make_intrusive<GradientTarget>();
  target->transposed = !weight.is_leaf() && weight.is_view();
  target->leaf = target->transposed ? at::Tensor(weight._base()) : weight;
  target->queue = std::move(queue);
  if (!target->leaf.is_leaf() || !target->leaf.requires_grad() ||
      (target->transposed && !is_transpose(weight, target->leaf))) {
    return at::linear(input, weight, bias);
  }
  // The reshape is outside the autograd function, because a view that was made inside could not be
  // changed in place.
  std::vector<int64_t> shape = input.sizes().vec();
  shape.back() = weight.size(0);
  const at::Tensor rows = input.reshape({-1, input.size(-1)});
  return DeferredLinear::apply(rows, weight, bias, target).view(shape);
}

}  // namespace towline
