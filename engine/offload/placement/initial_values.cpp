#include <ATen/core/grad_mode.h>

#include <unordered_map>
#include <unordered_set>
#include <utility>

#include <towline/engine/offload/placement/initial_values.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/placement.hpp>
#include <towline/storage/tensor/tensor_state.hpp>

namespace towline {
namespace {

/// Gives host memory to those of `tensors` that are on `meta`, until the result is dropped. The
/// memory is new, or else that of the tensors with the same names in `memory`.
std::shared_ptr<void> lend_memory(NamedTensors tensors, std::optional<TensorSet> memory = {}) {
  tensors = only_on_meta(std::move(tensors));
  if (!memory) memory = TensorSet::allocate(pack_layout(describe(tensors)));
  rebind(tensors, memory->layout(), place(*memory));
  return {nullptr, [lent = std::move(tensors)](void* /*nothing*/) { rebind_to_meta(lent); }};
}

}  // namespace

InitialValues::InitialValues(const ModelState& model, Partition& parts,
                             const OffloadOptions& options, Location host)
    : parts_(parts), options_(options), host_(host) {
  if (options.init) {
    outside_blocks_ = lend_memory(parts.outside_blocks());
    options.init->run("");
  } else {
    const NamedTensors empty = only_on_meta(options.source ? model.unsaved : model.all());
    if (!empty.empty()) {
      throw InvalidArgumentError("tensor ", quote(empty.front().first), " is on the meta device, ",
                                 "so the model needs a source that holds it, or `init`");
    }
  }
  if (!options.transform) return;
  for (ModelPart& part : parts.all()) {
    with_values(part, [&] { transformed_.push_back(transform(model, part)); });
  }
}

void InitialValues::with_values(const ModelPart& part, const std::function<void()>& use,
                                std::optional<TensorSet> memory) const {
  std::shared_ptr<void> lent;
  if (options_.init && !part.path.empty()) {
    lent = lend_memory(part.tensors, std::move(memory));
    options_.init->run(part.path);
  }
  use();
}

TensorSet InitialValues::transform(const ModelState& model, ModelPart& part) const {
  std::unordered_set<const c10::TensorImpl*> parameters;
  for (const auto& named : model.parameters) parameters.insert(named.second.unsafeGetTensorImpl());
  // A tied parameter is transformed once, under the first of its names.
  std::unordered_map<const c10::TensorImpl*, at::Tensor> results;
  NamedTensors values = part.tensors;
  const at::NoGradGuard no_gradients;
  for (auto& [name, tensor] : values) {
    if (!parameters.contains(tensor.unsafeGetTensorImpl())) continue;
    at::Tensor& result = results[tensor.unsafeGetTensorImpl()];
    if (!result.defined()) result = options_.transform(name, tensor.detach());
    tensor = result;
  }
  values = resolved(std::move(values));
  part.lay_out(values);
  TensorSet copy = TensorSet::allocate(part.packed, host_);
  borrow(values).copy_to(copy);
  return copy;
}

void InitialValues::fill(size_t part, const TensorSet& into) {
  const ModelPart& chosen = parts_.all()[part];
  if (!transformed_.empty()) {
    std::exchange(transformed_[part], {}).copy_to(into);
  } else if (options_.source && part < parts_.saved().size()) {
    options_.source->read(into, std::nullopt).finish();
  } else {
    with_values(chosen, [&] { borrow(chosen.tensors).copy_to(into); });
  }
}

TensorSet InitialValues::take(size_t part) {
  if (!transformed_.empty()) return std::exchange(transformed_[part], {});
  const ModelPart& chosen = parts_.all()[part];
  TensorSet copy = TensorSet::allocate(chosen.packed, host_);
  if (options_.init) {
    with_values(chosen, [&] { copy_if_elsewhere(chosen.tensors, copy); }, copy);
  } else {
    fill(part, copy);
  }
  return copy;
}

}  // namespace towline
