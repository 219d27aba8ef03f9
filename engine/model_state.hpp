#pragma once

#include <towline/engine/source.hpp>
#include <towline/storage/tensor/tensors.hpp>

namespace towline {

class ModelGuard;

/// A model's live tensors, under every name that each has.
struct ModelState {
  NamedTensors parameters;
  /// Those that belong in a checkpoint.
  NamedTensors buffers = {};
  /// A first path component that a checkpoint may lack or add, such as "transformer".
  std::string prefix = {};
  /// The tensors that no source fills, but which go to a device with the rest: the other buffers,
  /// and an adapter's weights.
  NamedTensors unsaved = {};
  /// True when the names have been matched with the source by the caller, who has then also seen to
  /// ties and to the source's unused tensors. The Python package does that with the model's loader.
  bool matched = false;
  /// What keeps the model's requests and its reloads apart. By default, all states that start with
  /// the same tensor share one.
  std::shared_ptr<ModelGuard> guard = {};

  /// Parameters, then buffers.
  NamedTensors all() const;
  /// The same, each under the name that `source` has for it.
  NamedTensors named_as_in(const Layout& source) const;
};

/// `name` without the first path component `prefix` if it has that, and otherwise with it.
std::string toggle_prefix(const std::string& name, const std::string& prefix);

/// Throws, naming the source, the tensor and the field, unless `source` can fill `wanted`.
void check_can_fill(const Source& source, const Layout& wanted);

}  // namespace towline
