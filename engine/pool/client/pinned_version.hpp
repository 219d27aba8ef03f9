#pragma once

#include <towline/engine/pool/client/client.hpp>
#include <towline/engine/pool/weights.hpp>

namespace towline::pooling {

/// What a publish needs to know of its `base`, beyond what users see. Every `Weights` is one. Any
/// thread may use it.
class PinnedVersion : public Weights {
 public:
  virtual PoolClient& client() const = 0;
  /// Returns the version's shares, as a read last found them.
  virtual LiveExtentMap& extent_map() const = 0;
};

}  // namespace towline::pooling
