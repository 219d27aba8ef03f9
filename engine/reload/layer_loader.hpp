#pragma once

#include <towline/engine/pool/weights.hpp>
#include <towline/engine/reload/layers.hpp>

namespace towline {

/// Brings one version into layers. A tensor that needs no cast, formula or transform is read
/// straight into its place. One thread at a time.
class LayerLoader {
 public:
  /// Told on the thread that calls `run`.
  class Observer {
   public:
    virtual ~Observer() = default;
    /// Its values are about to change.
    virtual void on_touch(const Layer& /*layer*/) {}
    /// They have, on their device too.
    virtual void on_loaded(const Layer& /*layer*/, uint64_t /*received*/) {}
    /// What buffers and a transform's results take now.
    virtual void on_extra(uint64_t /*bytes*/) {}
  };

  /// Moves nothing. Throws, naming the tensor, unless the version can fill each, or leaves it to a
  /// transform. `weights` and `options` must outlive it.
  LayerLoader(const Weights& weights, std::vector<Layer> layers, const LoadOptions& options);

  /// The bytes that are to be received.
  uint64_t expected() const;

  /// With fan-out, receives everything into host memory. It changes no tensor.
  void prepare();
  /// After `prepare`. However it ends, nothing is still being written.
  void run(Observer& observer);

 private:
  /// How one layer's values arrive.
  struct Delivery {
    Layer layer;
    NamedTensors direct = {};
    /// Packed: the others that the source has, as it has them; and the inputs of formulas.
    std::shared_ptr<const Layout> buffered = {};
    uint64_t nbytes = 0;
  };
  struct Arrival;

  Delivery plan(Layer layer) const;
  uint64_t extra_for(const Delivery& delivery) const;
  Transfer read(const Delivery& delivery, TensorSet into) const;
  void start(Arrival& arrival, Observer& observer) const;
  void land(const Arrival& arrival, uint64_t extra, Observer& observer) const;

  const Weights& weights_;
  const LoadOptions& options_;
  std::vector<Delivery> deliveries_;
  std::shared_ptr<const Source> mirror_;
};

}  // namespace towline
