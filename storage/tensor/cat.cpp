#include <ATen/ops/cat.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <variant>

#include <towline/common/error.hpp>
#include <towline/storage/layout/view.hpp>
#include <towline/storage/tensor/cat.hpp>
#include <towline/storage/tensor/tensor_state.hpp>
#include <towline/storage/tensor/torch_internals.hpp>

namespace towline {
namespace {

/// The view that covers all the tensors. It starts at the first tensor that has elements.
struct JoinedView {
  Dims shape;
  Dims strides;
  size_t first;
  int64_t dim;
};

/// Returns why `tensor` cannot follow `first` in one view, whatever its offset. The result is empty
/// if it can.
std::string_view find_difference(const at::Tensor& first, const at::Tensor& tensor, int64_t dim) {
  if (tensor.dtype() != first.dtype()) return "has another dtype";
  if (tensor.dim() != first.dim()) return "has another shape";
  for (int64_t other = 0; other < first.dim(); ++other) {
    if (other != dim && tensor.size(other) != first.size(other)) return "has another shape";
  }
  if (tensor.numel() == 0) return {};
  if (!tensor.is_alias_of(first)) return "is in another storage";
  if (tensor.is_conj() != first.is_conj() || tensor.is_neg() != first.is_neg()) {
    return "is conjugated or negated otherwise";
  }
  for (int64_t other = 0; other < first.dim(); ++other) {
    if (other != dim && first.size(other) > 1 && tensor.stride(other) != first.stride(other)) {
      return "has other strides";
    }
  }
  return {};
}

/// Returns the joined view's stride along `dim`. A tensor of size 1 along `dim` can state any
/// stride there. If all have size 1, and the second lies just past the first, the stride is the
/// distance between those two.
int64_t find_step(at::TensorList tensors, size_t first, int64_t dim) {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() != 0 && tensor.size(dim) > 1) return tensor.stride(dim);
  }
  const at::Tensor& head = tensors[first];
  for (const at::Tensor& next : tensors.slice(first + 1)) {
    if (next.numel() == 0) continue;
    const int64_t distance = next.storage_offset() - head.storage_offset();
    return distance == 1 || distance == head.numel() ? distance : head.stride(dim);
  }
  return head.stride(dim);
}

/// Returns true if autograd would miss a change to one of the tensors in their joined view. The
/// view has the first tensor's version count, and its node checks the other tensors only if one of
/// them needs a gradient.
bool would_hide_changes(at::TensorList tensors, const at::Tensor& head) {
  if (!at::GradMode::is_enabled() || head.is_inference() ||
      std::ranges::any_of(tensors, &at::Tensor::requires_grad)) {
    return false;
  }
  return std::ranges::any_of(tensors, [&](const at::Tensor& tensor) {
    return tensor.numel() != 0 && !is_same_count(count_of(tensor), count_of(head));
  });
}

/// Returns the joined view, or the reason why there is none.
std::variant<JoinedView, std::string> find_view(at::TensorList tensors, int64_t dim) {
  if (!std::ranges::all_of(tensors, is_plain)) return "not all are plain strided tensors";
  const auto* const filled = std::ranges::find_if(tensors, &at::Tensor::numel);
  const size_t first = filled == tensors.end() ? 0 : filled - tensors.begin();
  const at::Tensor& head = tensors[first];
  if (dim < -head.dim() || dim >= head.dim()) return text("they have no dimension ", dim);
  dim = dim < 0 ? dim + head.dim() : dim;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const std::string_view difference = find_difference(head, tensors[index], dim);
    if (!difference.empty()) return text("tensor ", index, ' ', difference);
  }

  JoinedView joined{head.sizes().vec(), head.strides().vec(), first, dim};
  const int64_t step = joined.strides[dim] = find_step(tensors, first, dim);
  int64_t& length = joined.shape[dim] = 0;
  for (size_t index = 0; index < tensors.size(); length += tensors[index++].size(dim)) {
    const at::Tensor& tensor = tensors[index];
    if (tensor.numel() == 0) continue;
    if (tensor.size(dim) > 1 && tensor.stride(dim) != step) {
      return text("tensor ", index, " has other strides");
    }
    if (tensor.storage_offset() != head.storage_offset() + length * step ||
        (step == 0 && index != first)) {
      return text("tensor ", index, " does not start where those before it end");
    }
  }
  if (View{{}, joined.shape, joined.strides}.may_overlap_itself()) return "they overlap";
  if (would_hide_changes(tensors, head)) {
    return "autograd would miss a change to them (freeze them before they are packed, or use "
           "no_grad)";
  }
  return joined;
}

struct CatView : torch::autograd::Function<CatView> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, at::TensorList tensors,
                            const JoinedView& joined) {
    // The tensors are saved so that backward refuses a change to any of them, not only to the
    // first.
    context->save_for_backward(tensors.vec());
    context->saved_data["dim"] = joined.dim;
    return tensors[joined.first].as_strided(joined.shape, joined.strides);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const int64_t dim = context->saved_data["dim"].toInt();
    torch::autograd::variable_list parts;
    int64_t start = 0;
    for (const at::Tensor& tensor : context->get_saved_variables()) {
      parts.push_back(gradients[0].narrow(dim, start, tensor.size(dim)));
      start += tensor.size(dim);
    }
    parts.emplace_back();  // The argument `joined` has no gradient.
    return parts;
  }
};

}  // namespace

at::Tensor cat(at::TensorList tensors, int64_t dim, Copying copy) try {
  if (tensors.empty()) throw InvalidArgumentError("there are no tensors to join");
  if (copy == Copying::kAlways) return at::cat(tensors, dim);
  const auto found = find_view(tensors, dim);
  if (const JoinedView* joined = std::get_if<JoinedView>(&found))
    return CatView::apply(tensors, *joined);
  if (copy == Copying::kIfNeeded) return at::cat(tensors, dim);
  throw InvalidArgumentError("cannot join the tensors without a copy: ",
                             std::get<std::string>(found));
} catch (const c10::OutOfMemoryError&) {
  throw;
} catch (const c10::Error& error) {
  throw InvalidArgumentError("cannot join the tensors: ", error.what_without_backtrace());
}

}  // namespace towline
