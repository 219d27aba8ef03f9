#pragma once

#include <towline/engine/model_state.hpp>
#include <towline/engine/reload/options.hpp>

namespace towline {

/// Tensors that are loaded together. No other layer shares their bytes.
struct Layer {
  std::string name;
  /// Under the names to ask the source for. One that is tied is here once.
  NamedTensors tensors = {};
  /// The model's name for each.
  std::vector<std::string> names = {};
  /// By the names in `tensors`.
  Recipes recipes = {};
  Formulas formulas = {};
  uint64_t nbytes = 0;
};

/// In the model's order; or without `apart`, all as one.
/// Throws NotFoundError for a recipe or a skip that no tensor answers to, and MismatchError if the
/// source is not this model's.
std::vector<Layer> find_layers(const ModelState& model, const Source& source,
                               const LoadOptions& options, bool apart = true);

}  // namespace towline
