#pragma once

#include <towline/engine/model_state.hpp>

// Checks that a source is a checkpoint of the very model that it is to fill.

namespace towline {

/// Throws MismatchError if one of the source's `unused` tensors belongs to something that the model
/// has: it lies in a numbered block, in a further block of a stack, or beside a layer's weight. The
/// others, such as a whole head, pass. `names` and `prefix` are as in the model's ModelState.
void check_unused(const Source& source, const std::vector<std::string>& unused,
                  const std::vector<std::string>& names, const std::string& prefix);

/// For a model that is filled by name: throws as `check_unused` does, and logs the tensors that
/// pass.
void check_all_used(const Source& source, const ModelState& model);

/// For a model that is filled by name: throws MismatchError if two names of one tensor have
/// different values in the source. It reads those that the source does not store as one. `tensors`
/// have the source's names, and `layout` describes them in the same order.
void check_ties(const Source& source, const NamedTensors& tensors, const Layout& layout);

}  // namespace towline
