#pragma once

#include <towline/engine/model/model_guard.hpp>
#include <towline/engine/model_state.hpp>

// These functions find the one ModelGuard of a model. StreamerState, Reloader, `load_into` and the
// Python bindings call them, on any thread.

namespace towline {

/// Makes a guard that clears autocast's cache after a change, since that cache holds casts of the
/// old weights.
std::shared_ptr<ModelGuard> make_guard();

/// Returns `model.guard` if it is set. Otherwise returns the guard that is registered for the
/// storage of the model's first tensor, and makes one if there is none yet. A registered guard
/// lasts as long as that storage.
std::shared_ptr<ModelGuard> guard_of(const ModelState& model);

/// Registers `guard` again after the model's tensors have moved to other storages, so that
/// `guard_of` still finds it.
void keep_guard(const ModelState& model, const std::shared_ptr<ModelGuard>& guard);

}  // namespace towline
