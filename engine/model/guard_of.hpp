#pragma once

#include <towline/engine/model/model_guard.hpp>
#include <towline/engine/model_state.hpp>

namespace towline {

/// A guard that also drops the casts which autocast has cached of the old weights.
std::shared_ptr<ModelGuard> make_guard();

/// The model's own `guard`, or else the one that goes with the storage of its first tensor. If
/// there is none yet, one is made. It lasts as long as that storage.
std::shared_ptr<ModelGuard> guard_of(const ModelState& model);

/// Lets `guard_of` find `guard` again, after the model's tensors have moved to other storages.
void keep_guard(const ModelState& model, const std::shared_ptr<ModelGuard>& guard);

}  // namespace towline
