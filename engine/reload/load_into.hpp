#pragma once

#include <towline/engine/model_state.hpp>
#include <towline/engine/pool/weights.hpp>
#include <towline/engine/reload/options.hpp>

namespace towline {

/// Fills a model's tensors in place. Those on `meta` are given memory: at `location`, or else where
/// the others are. A mismatch changes nothing; a transfer that fails leaves the values undefined.
void load_into(const Weights& weights, const ModelState& model, const LoadOptions& options = {},
               std::optional<Location> location = {});

/// The same from any source, and for each tensor from its namesake.
void read_into(const Source& source, const NamedTensors& tensors,
               std::optional<Location> location = {});

}  // namespace towline
