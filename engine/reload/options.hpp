#pragma once

#include <functional>

#include <towline/engine/model/formula.hpp>

namespace towline {

/// Options for how a model's tensors get their values from a version.
struct LoadOptions {
  /// The recipes, keyed by the model's tensor names.
  Recipes recipes = {};
  /// If true, a tensor may have another dtype than its source. Such a tensor is received into a
  /// buffer, and then cast.
  bool cast = false;
  /// If true, the load uses `Weights::fan_out`. The whole copy arrives before any tensor changes.
  bool fan_out = false;
  /// Patterns for the tensors to leave as they are. A pattern matches a name that contains it as
  /// whole components.
  std::vector<std::string> skip = {};
  /// The paths of the layers. By default, a tensor's layer is its path up to the first number, or
  /// the module that holds the tensor if the path has no number.
  std::vector<std::string> blocks = {};
  /// A function that gets one layer's tensors in the source's dtypes and shapes, and returns values
  /// for any of the layer's tensors. The other tensors take the values that arrived.
  std::function<NamedTensors(const std::string& layer, const NamedTensors& arrived)> transform = {};
  /// The formulas, keyed by the model's tensor names. A tensor that has a formula needs no recipe.
  Formulas formulas = {};
  /// If true, it is an error for the version to have more blocks than the model, or more tensors in
  /// one of the model's layers. With recipes, formulas or `skip` there is no such check, since only
  /// a part may be wanted.
  bool strict = true;
  /// Identifies the transform, if it is not 0. A reload of a delta then skips each layer whose
  /// inputs have not changed since the last reload, provided that that had the same key.
  uint64_t transform_key = 0;
};

}  // namespace towline
