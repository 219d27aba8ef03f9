#pragma once

#include <towline/engine/source.hpp>
#include <towline/storage/tensor/tensors.hpp>

namespace towline {

/// A model's live tensors, under every name that each has.
struct ModelState {
  NamedTensors parameters;
  /// Those that belong in a checkpoint.
  NamedTensors buffers = {};
  /// A first path component that a checkpoint may lack or add, such as "transformer".
  std::string prefix = {};
  /// The other buffers, which no source fills, but which go to a device with the rest.
  NamedTensors unsaved = {};

  /// Parameters, then buffers.
  NamedTensors all() const;
  /// The same, each under the name that `source` has for it.
  NamedTensors named_as_in(const Layout& source) const;
};

/// Throws, naming the source, the tensor and the field, unless `source` can fill `wanted`.
void check_can_fill(const Source& source, const Layout& wanted);

}  // namespace towline
