#pragma once

#include <towline/engine/model_state.hpp>
#include <towline/engine/pool/weights.hpp>
#include <towline/engine/reload/options.hpp>

namespace towline {

/// Fills a model's tensors in place. Tensors on `meta` get memory at `location`, or else where the
/// other tensors are. Like a reload, this waits for the model's open passes, and runs `when_loaded`
/// before the next pass. A mismatch changes nothing. After a failure part-way, passes are refused.
void load_into(const Weights& weights, const ModelState& model, const LoadOptions& options = {},
               std::optional<Location> location = {},
               const std::function<void()>& when_loaded = {});

/// Fills each tensor from the tensor of the same name in any source. The caller must make sure that
/// no pass runs meanwhile.
void read_into(const Source& source, const NamedTensors& tensors,
               std::optional<Location> location = {});

}  // namespace towline
