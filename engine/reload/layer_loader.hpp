#pragma once

#include <towline/engine/pool/weights.hpp>
#include <towline/engine/reload/layers.hpp>

namespace towline {

/// The two routes by which a layer's tensors get a version's bytes.
struct LayerRoutes {
  /// These tensors are read straight into place.
  NamedTensors direct;
  /// The packed layout of the layer's buffer. It holds the other tensors as the source has them,
  /// and the inputs of formulas.
  Layout buffered;
};

/// Decides the route of each tensor, and adds the recipes of the formulas' inputs to `layer`.
LayerRoutes sort_by_route(const Layout& source, Layer& layer, const LoadOptions& options);

/// Reads one version of a model into the model's layers. A tensor that needs no cast, formula or
/// transform is read straight into its place, and the others go through a buffer.
///
/// `Reloader::reload` and `load_into` each make a loader for one load. They use it on their
/// caller's thread, where the callbacks and any transform run too.
class LayerLoader {
 public:
  struct LoadCallbacks {
    /// This is called just before a layer's values start to change, perhaps twice for one layer.
    std::function<void(const Layer&)> on_touch;
    /// This is called once a layer has its new values, on its device too.
    std::function<void(const Layer&, uint64_t received)> on_loaded = [](auto&&...) {};
    /// This is called with the bytes that buffers and a transform's results now take.
    std::function<void(uint64_t bytes)> on_extra = [](auto&&...) {};
  };

  /// Plans the reads, and moves no bytes. Throws, naming the tensor, unless each tensor can be
  /// filled from the version or is left to a transform. `weights` and `options` must outlive the
  /// loader.
  LayerLoader(const Weights& weights, std::vector<Layer> layers, const LoadOptions& options);

  /// Returns the number of bytes that the load will receive.
  uint64_t expected() const { return expected_; }

  /// With fan-out, receives everything into host memory. Otherwise does nothing. No tensor changes.
  void prepare();
  /// Loads the layers in order. Call `prepare` first. Whether this returns or throws, nothing is
  /// still being written afterwards.
  void run(const LoadCallbacks& callbacks) const;

 private:
  /// One layer, with its `LayerRoutes`.
  struct LayerPlan {
    Layer layer;
    NamedTensors direct = {};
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
