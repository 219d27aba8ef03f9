#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>

#include <towline/common/error.hpp>
#include <towline/engine/model/formula.hpp>

namespace towline {
namespace {

/// Calls `visit` on `value` if it is a tensor, or on each tensor in it if it is a list.
template <class Visit>
void each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) each_tensor(item, visit);
}

/// The values of a formula's variables. Each value is dropped at its last use, to bound the memory.
class FormulaValues {
 public:
  FormulaValues(const Formula& formula, c10::Device device) : device_(device) {
    const auto count = [this](const at::Tensor& tensor) {
      ++values_[tensor.unsafeGetTensorImpl()].uses;
    };
    for (const Formula::Step& step : formula.steps) {
      for (const c10::IValue& argument : step.arguments) each_tensor(argument, count);
    }
    count(formula.result);
  }

  void set(const at::Tensor& variable, const at::Tensor& value) {
    VariableValue& held = values_[variable.unsafeGetTensorImpl()];
    if (held.uses > 0) held.value = value;
  }

  at::Tensor use(const at::Tensor& tensor) {
    if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
    if (!tensor.is_meta()) return tensor.to(device_);
    VariableValue& held = values_[tensor.unsafeGetTensorImpl()];
    if (!held.value.defined())
      throw InvalidArgumentError("a formula uses a variable that is unset");
    return --held.uses > 0 ? held.value : std::exchange(held.value, {});
  }

  c10::IValue substitute(const c10::IValue& argument) {
    if (argument.isTensor()) return use(argument.toTensor());
    if (argument.isDevice()) return device_;
    if (!argument.isList()) return argument;
    c10::impl::GenericList list(argument.toList().elementType());
    for (const c10::IValue& item : argument.toListRef()) list.push_back(substitute(item));
    return list;
  }

 private:
  struct VariableValue {
    size_t uses = 0;
    at::Tensor value;
  };

  const c10::Device device_;
  std::unordered_map<const c10::TensorImpl*, VariableValue> values_;
};

void run_step(const Formula::Step& step, FormulaValues& variables) try {
  std::vector<c10::IValue> stack;
  stack.reserve(step.arguments.size());
  for (const c10::IValue& argument : step.arguments)
    stack.push_back(variables.substitute(argument));
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(step.name.c_str(), step.overload.c_str())
      .callBoxed(stack);
  size_t next = 0;
  for (const c10::IValue& returned : stack) {
    each_tensor(returned,
                [&](const at::Tensor& value) { variables.set(step.results.at(next++), value); });
  }
} catch (const c10::OutOfMemoryError& error) {
  throw ResourceError(error.what_without_backtrace());
} catch (const c10::Error& error) {
  throw MismatchError("the loader's ", step.name, " failed: ", error.what_without_backtrace());
}

}  // namespace

void Formula::add_inputs(const std::string& name, std::vector<Layout::Entry>& entries,
                         Recipes& recipes) const {
  for (size_t index = 0; index < inputs.size(); ++index) {
    const at::Tensor& variable = inputs[index].variable;
    entries.push_back({text(name, " (input ", index, ')'),
                       View::contiguous(to_dtype(variable.scalar_type()), variable.sizes().vec())});
    recipes[entries.back().name] = inputs[index].recipe;
  }
}

at::Tensor Formula::evaluate(std::span<const at::Tensor> values, c10::Device device) const {
  const c10::InferenceMode no_gradients;
  // The steps were recorded after any autocast, and must not be cast again.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  FormulaValues variables(*this, device);
  for (size_t index = 0; index < inputs.size(); ++index) {
    variables.set(inputs[index].variable, values[index]);
  }
  for (const Step& step : steps) run_step(step, variables);
  return variables.use(result);
}

}  // namespace towline
