#pragma once

#include <ATen/core/ivalue.h>

#include <unordered_map>

#include <towline/storage/layout/recipe.hpp>
#include <towline/storage/tensor/tensors.hpp>

namespace towline {

/// The steps that compute one tensor from a source when a recipe alone cannot make it, such as a
/// cast, a pad or a scale. Tensors on `meta` are the formula's variables, and all other tensors are
/// constants. Any thread may evaluate a formula.
struct Formula {
  /// A variable whose values are read from the source. Its recipe has at least one part.
  struct Input {
    at::Tensor variable;
    Recipe recipe;
  };

  /// A call of a PyTorch operator, with every argument of its schema.
  struct Step {
    /// The operator's name and overload, such as "aten::mul" and "Tensor".
    std::string name;
    std::string overload;
    std::vector<c10::IValue> arguments;
    /// A variable for each tensor that the operator returns.
    std::vector<at::Tensor> results;
  };

  std::vector<Input> inputs = {};
  std::vector<Step> steps = {};
  at::Tensor result = {};
  /// The dtype of the finished tensor, to which `result` is cast.
  c10::ScalarType dtype = c10::kFloat;

  /// Adds a row-major entry and a recipe for each input of the tensor `name`.
  void add_inputs(const std::string& name, std::vector<Layout::Entry>& entries,
                  Recipes& recipes) const;

  /// Computes `result` from the inputs' `values`, and returns it without casting it to `dtype`. The
  /// operators run on `device`, in this thread's current stream. The result may be a view of a
  /// value or of a constant.
  at::Tensor evaluate(std::span<const at::Tensor> values, c10::Device device) const;
};

/// Maps a destination tensor's name to its formula.
using Formulas = std::unordered_map<std::string, std::shared_ptr<const Formula>>;

}  // namespace towline
