#pragma once

#include <towline/engine/model_state.hpp>
#include <towline/engine/pool/weights.hpp>
#include <towline/engine/reload/options.hpp>

namespace towline {

/// Fills a model's tensors in place. Those on `meta` are given memory: at `location`, or else where
/// the others are. As a reload does, it waits for the model's passes, and runs `when_loaded` before
/// the next. A mismatch changes nothing. After a failure part-way, passes are refused.
void load_into(const Weights& weights, const ModelState& model, const LoadOptions& options = {},
               std::optional<Location> location = {},
               const std::function<void()>& when_loaded = {});

/// Fills each tensor from its namesake in any source. The caller keeps passes away.
void read_into(const Source& source, const NamedTensors& tensors,
               std::optional<Location> location = {});

}  // namespace towline
