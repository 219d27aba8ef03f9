#pragma once

#include <towline/engine/model_state.hpp>
#include <towline/engine/reload/options.hpp>

namespace towline {

/// A group of tensors that are loaded together. No other layer shares their bytes.
struct Layer {
  std::string name;
  /// The tensors, under the names to ask the source for. A tied tensor appears once.
  NamedTensors tensors = {};
  /// The model's name for each of `tensors`.
  std::vector<std::string> names = {};
  /// The recipes and formulas, keyed by the names in `tensors`.
  Recipes recipes = {};
  Formulas formulas = {};
  uint64_t nbytes = 0;

  /// Returns the layer with only these of its tensors. `nbytes` stays that of the whole layer.
  Layer only(std::span<const size_t> indices) const;
};

/// Groups a model's tensors into layers, in the model's order. Without `apart`, all tensors form
/// one layer. `Reloader::reload` and `load_into` call this on their caller's thread, and pass the
/// result to a LayerLoader.
///
/// Throws NotFoundError for a recipe or a skip pattern that matches no tensor, and MismatchError if
/// the source is not this model's.
std::vector<Layer> find_layers(const ModelState& model, const Source& source,
                               const LoadOptions& options, bool apart = true);

}  // namespace towline
