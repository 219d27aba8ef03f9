#pragma once

#include <mutex>

#include <towline/engine/model/ledger.hpp>
#include <towline/engine/model_state.hpp>
#include <towline/engine/pool/weights.hpp>
#include <towline/engine/reload/options.hpp>

namespace towline {

struct HeldTensors;

struct ReloadOptions {
  /// If true, a reload fills a second copy while passes go on, and then switches to that copy all
  /// at once, or not at all.
  bool staged = false;
  /// If true, a pass waits for a reload that is under way. Otherwise the pass throws
  /// IncompleteError.
  bool wait = true;
};

/// The progress of the reload that is under way, or else of the last reload.
struct ReloadProgress {
  /// The bytes that the reload will receive, and the bytes that it has received so far into the
  /// model or its staged copy. Changes count as the bytes that they take on the wire.
  uint64_t bytes_expected = 0;
  uint64_t bytes_loaded = 0;
  /// The bytes that the reload holds beside the model's own tensors, on their devices, and the most
  /// that it has held.
  uint64_t bytes_held = 0;
  uint64_t peak_bytes_held = 0;
};

/// Gives a live model new values in place, layer by layer. No pass sees two versions, and no tensor
/// moves. The reloaders and streamers of one model share its passes and its version. Any thread may
/// call a reloader.
class Reloader {
 public:
  /// The model must be on the devices that it is to run on.
  explicit Reloader(const ModelState& model, ReloadOptions options = {});

  /// These two calls begin and end a pass on one thread. During a pass the weights are one version,
  /// and do not change. The pass covers the work that the thread's current streams have been given
  /// by the time of `leave`. After a reload has failed halfway, `enter` throws IncompleteError
  /// until a reload succeeds.
  void enter();
  void leave();

  /// Calls `body()` as one pass.
  template <class Body>
  auto run(Body&& body) {
    enter();
    const std::shared_ptr<void> leaving(nullptr, [this](void* /*nothing*/) { leave(); });
    return body();
  }

  /// Waits for the open passes, runs `when_quiet`, loads the version, and runs `when_loaded` before
  /// any pass can begin. A mismatch changes nothing, unless only a transform can reveal it. After a
  /// failure, this reloader's next reload of the same version loads only the layers that lack it.
  void reload(const Weights& weights, const ModelState& model, const LoadOptions& how = {},
              const std::function<void()>& when_quiet = {},
              const std::function<void()>& when_loaded = {});

  ReloadProgress progress() const;
  /// Returns each layer's version, in the model's order. The result is empty before the first
  /// reload.
  std::vector<LayerVersion> versions() const;
  /// Returns the version that all layers hold. It is 0 before any reload, and empty while they
  /// differ.
  std::optional<uint64_t> version() const;

 private:
  void note_held(uint64_t bytes);

  const ReloadOptions options_;
  const std::shared_ptr<ModelGuard> guard_;
  /// Distinguishes this reloader from all others in the ledger's stamps.
  const uint64_t number_;
  /// Only the thread that is reloading uses this.
  const std::shared_ptr<HeldTensors> held_;
  /// Guards `progress_`, which the reloading thread writes and any thread may read.
  mutable std::mutex mutex_;
  ReloadProgress progress_;
};

}  // namespace towline
