#pragma once

#include <towline/engine/model_state.hpp>

// These functions check that a source is a checkpoint of the very model that it is to fill.
// PlacedWeights and `find_layers` call them before any weight changes, and Python's loader calls
// `check_unused`. They run on the caller's thread, and keep no state.

namespace towline {

/// Throws MismatchError if one of the source's `unused` tensors belongs to something that the model
/// has, which means that the tensor lies in a numbered block, in a further block of a stack, or
/// beside a layer's weight. Other unused tensors, such as a whole head, are allowed. `names` and
/// `prefix` are those of the model's ModelState.
void check_unused(const Source& source, const std::vector<std::string>& unused,
                  const std::vector<std::string>& names, const std::string& prefix);

/// Finds the source's tensors that a model filled by name would not use. Throws as `check_unused`
/// does, and logs the unused tensors that are allowed.
void check_all_used(const Source& source, const ModelState& model);

/// Throws MismatchError if two names of one tied tensor have different values in the source. It is
/// for a model that is filled by name, and reads the tensors that the source stores separately.
/// `tensors` have the source's names, and `layout` describes them in the same order.
void check_ties(const Source& source, const NamedTensors& tensors, const Layout& layout);

}  // namespace towline
