#pragma once

#include <ATen/core/ivalue.h>

#include <unordered_map>

#include <towline/storage/layout/recipe.hpp>
#include <towline/storage/tensor/tensors.hpp>

namespace towline {

/// How one tensor is computed from a source, where a recipe alone cannot make it: by a cast, a pad
/// or a scale, say. Tensors on `meta` are its variables, and any others are constants.
/// Any thread may evaluate it.
struct Formula {
  /// A variable whose values are read from the source. Its recipe has at least one part.
  struct Input {
    at::Tensor variable;
    Recipe recipe;
  };

  /// A call of a PyTorch operator, with every argument of its schema.
  struct Step {
    /// As "aten::mul" and "Tensor".
    std::string name;
    std::string overload;
    std::vector<c10::IValue> arguments;
    /// A variable for each tensor that the operator returns.
    std::vector<at::Tensor> results;
  };

  std::vector<Input> inputs = {};
  std::vector<Step> steps = {};
  at::Tensor result = {};
  /// The tensor is `result`, cast to this.
  c10::ScalarType dtype = c10::kFloat;

  /// Adds a row-major entry and a recipe for each input of the tensor `name`.
  void add_inputs(const std::string& name, std::vector<Layout::Entry>& entries,
                  Recipes& recipes) const;

  /// Gives `result`, not yet cast, from the inputs' `values`. The operators run on `device`, in
  /// this thread's current stream. The result may be a view of a value or of a constant.
  at::Tensor evaluate(std::span<const at::Tensor> values, c10::Device device) const;
};

/// By the destination's names.
using Formulas = std::unordered_map<std::string, std::shared_ptr<const Formula>>;

}  // namespace towline
