#pragma once

#include <mutex>

#include <towline/engine/model/ledger.hpp>
#include <towline/engine/model_state.hpp>
#include <towline/engine/pool/weights.hpp>
#include <towline/engine/reload/options.hpp>

namespace towline {

struct ReloadOptions {
  /// Loads a second copy while passes go on, and then switches to it all at once, or not at all.
  bool staged = false;
  /// Whether a pass waits for a reload that is under way. Otherwise it throws IncompleteError.
  bool wait = true;
};

/// Of the reload under way, or else of the last.
struct ReloadProgress {
  /// To be received, and received into the model or its staged copy so far.
  uint64_t bytes_expected = 0;
  uint64_t bytes_loaded = 0;
  /// Held beside the model's own tensors, on their devices: now, and at the most.
  uint64_t bytes_held = 0;
  uint64_t peak_bytes_held = 0;
};

/// Gives a live model new values in place, layer by layer. No pass sees two versions, and no tensor
/// moves. The reloaders and streamers of one model share its passes and its version. Any thread may
/// call it.
class Reloader {
 public:
  /// The model must be on the devices that it is to run on.
  explicit Reloader(const ModelState& model, ReloadOptions options = {});

  /// A pass: from `enter` to `leave` on one thread, the weights are one version and do not change.
  /// That covers the work which the thread's current streams have been given by `leave`.
  /// After a reload has failed halfway, `enter` throws IncompleteError until one succeeds.
  void enter();
  void leave();

  /// `body()`, as a pass.
  template <class Body>
  auto run(Body&& body) {
    enter();
    const std::shared_ptr<void> leaving(nullptr, [this](void* /*nothing*/) { leave(); });
    return body();
  }

  /// Waits for the passes under way, runs `when_quiet`, loads, and runs `when_loaded` before any
  /// pass can begin. A mismatch changes nothing, unless only a transform can show it. After a
  /// failure, this reloader's next reload of the same version goes on with the layers that lack it.
  void reload(const Weights& weights, const ModelState& model, const LoadOptions& how = {},
              const std::function<void()>& when_quiet = {},
              const std::function<void()>& when_loaded = {});

  ReloadProgress progress() const;
  /// In the model's order. Empty before the first reload.
  std::vector<LayerVersion> versions() const;
  /// That of all layers: 0 before any reload, and none while they differ.
  std::optional<uint64_t> version() const;

 private:
  void note_held(uint64_t bytes);

  const ReloadOptions options_;
  const std::shared_ptr<ModelGuard> guard_;
  /// Tells this reloader from all others in the ledger's stamps.
  const uint64_t number_;
  /// Guards `progress_`, which the reloading thread writes and any thread may read.
  mutable std::mutex mutex_;
  ReloadProgress progress_;
};

}  // namespace towline
