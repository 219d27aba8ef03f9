#pragma once

#include <towline/engine/pool/weights.hpp>
#include <towline/engine/reload/layers.hpp>

namespace towline {

/// Brings one version into layers. A tensor that needs no cast, formula or transform is read
/// straight into its place. One thread at a time.
class LayerLoader {
 public:
  struct LoadCallbacks {
    std::function<void(const Layer&)> on_touch;
    std::function<void(const Layer&, uint64_t received)> on_loaded = [](auto&&...) {};
    std::function<void(uint64_t bytes)> on_extra = [](auto&&...) {};
  };

  /// Moves nothing. Throws, naming the tensor, unless the version can fill each, or leaves it to a
  /// transform. `weights` and `options` must outlive it.
  LayerLoader(const Weights& weights, std::vector<Layer> layers, const LoadOptions& options);

  /// The bytes that are to be received.
  uint64_t expected() const { return expected_; }

  /// With fan-out, receives everything into host memory. It changes no tensor.
  void prepare();
  /// After `prepare`. However it ends, nothing is still being written.
  void run(const LoadCallbacks& callbacks) const;

 private:
  /// How one layer's values arrive.
  struct LayerPlan {
    Layer layer;
    NamedTensors direct = {};
    /// Packed: the others that the source has, as it has them; and the inputs of formulas.
    std::shared_ptr<const Layout> buffered = {};
    uint64_t nbytes = 0;
  };
  struct LayerReads;

  LayerPlan make_plan(Layer layer) const;
  LayerReads start(const LayerPlan& plan, const LoadCallbacks& callbacks) const;
  void finish(const LayerPlan& plan, const LayerReads& reads, uint64_t extra,
              const LoadCallbacks& callbacks) const;

  const Weights& weights_;
  const LoadOptions& options_;
  std::vector<LayerPlan> plans_;
  uint64_t expected_ = 0;
  uint64_t largest_layer_ = 0;
  std::shared_ptr<const Source> local_copy_;
};

}  // namespace towline
