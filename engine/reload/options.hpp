#pragma once

#include <functional>

#include <towline/engine/model/formula.hpp>

namespace towline {

/// How a model's tensors get their values from a version.
struct LoadOptions {
  /// By the model's names.
  Recipes recipes = {};
  /// Whether a tensor may have another dtype than its source. Such a one is received into a buffer.
  bool cast = false;
  /// See `Weights::fan_out`. The whole copy arrives before any tensor changes.
  bool fan_out = false;
  /// Tensors to leave as they are: those in whose name one of these is found, as whole components.
  std::vector<std::string> skip = {};
  /// The paths of the layers. By default, a tensor's layer is its path up to the first number in
  /// it, or else the module that it is in.
  std::vector<std::string> blocks = {};
  /// Gets what the source has for one layer, in the source's dtypes and shapes, and gives values
  /// for any of the layer's tensors. The rest take what arrived.
  std::function<NamedTensors(const std::string& layer, const NamedTensors& arrived)> transform = {};
  /// By the model's names. A tensor that has one needs no recipe.
  Formulas formulas = {};
  /// Whether it is an error that the version has more blocks than the model, or more tensors in one
  /// of its layers. With recipes or `skip`, it is taken that a part is wanted.
  bool strict = true;
};

}  // namespace towline
