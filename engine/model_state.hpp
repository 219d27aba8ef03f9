#pragma once

#include <towline/engine/source.hpp>
#include <towline/storage/tensor/tensors.hpp>

namespace towline {

class ModelGuard;

/// A model's live tensors, under every name that each has.
struct ModelState {
  NamedTensors parameters;
  /// The buffers that belong in a checkpoint.
  NamedTensors buffers = {};
  /// A first path component that a checkpoint may lack or add, such as "transformer".
  std::string prefix = {};
  /// The tensors that no source fills, but which move to a device with the rest. These are the
  /// other buffers, and an adapter's weights.
  NamedTensors unsaved = {};
  /// True when the caller has matched the names with the source, and has also checked the ties and
  /// the source's unused tensors. The Python package does that with the model's own loader.
  bool matched = false;
  /// The guard that keeps the model's requests and its reloads apart. By default, all states that
  /// start with the same tensor share one guard.
  std::shared_ptr<ModelGuard> guard = {};

  /// Returns the parameters, followed by the buffers.
  NamedTensors all() const;
  /// Returns the tensors of `all`, each under the name that `source` has for it.
  NamedTensors named_as_in(const Layout& source) const;
};

/// Removes the first path component `prefix` from `name`, or adds it if `name` lacks it.
std::string toggle_prefix(const std::string& name, const std::string& prefix);

/// Throws, naming the source, the tensor and the field, unless `source` can fill `wanted`.
void check_can_fill(const Source& source, const Layout& wanted);

}  // namespace towline
