#pragma once

#include <atomic>

#include <towline/engine/reload/gate.hpp>
#include <towline/engine/reload/ledger.hpp>

namespace towline {

struct ReloadOptions {
  /// Loads a second copy while passes go on, and then switches to it all at once, or not at all.
  bool staged = false;
  /// Whether a pass waits for a reload that is under way. Otherwise it throws IncompleteError.
  bool wait = true;
};

/// Gives a live model new values in place, layer by layer. No pass sees two versions, and no tensor
/// moves. Any thread may call it.
class Reloader {
 public:
  /// The model must be on the devices that it is to run on.
  explicit Reloader(const ModelState& model, ReloadOptions options = {});

  /// A pass: from `enter` to `leave` on one thread, the weights are one version and do not change.
  /// That covers the work which the thread's current streams have been given by `leave`.
  /// After a reload has failed halfway, `enter` throws IncompleteError until one succeeds.
  void enter() { gate_.enter(); }
  void leave();

  /// `body()`, as a pass.
  template <class Body>
  auto run(Body&& body) {
    enter();
    const std::shared_ptr<void> leaving(nullptr, [this](void* /*nothing*/) { leave(); });
    return body();
  }

  /// Waits for the passes under way, runs `when_quiet`, and loads. A mismatch changes nothing,
  /// unless only a transform can show it. After a failure, a reload of the same version goes on
  /// with the layers that lack it.
  void reload(const Weights& weights, const ModelState& model, const LoadOptions& how = {},
              const std::function<void()>& when_quiet = {});

  ReloadProgress progress() const { return ledger_.progress(); }
  /// In the model's order. Empty before the first reload.
  std::vector<LayerVersion> versions() const { return ledger_.versions(); }
  /// That of all layers: 0 before any reload, and none while they differ.
  std::optional<uint64_t> version() const { return ledger_.version(); }

 private:
  class Clerk;

  /// Runs a change with the gate shut on a refusal, and opens it on what the ledger then says.
  using Exclusively = std::function<void(Status refusal, const std::function<void()>& change)>;

  void reload_in_place(const Weights& weights, std::vector<Layer> layers, const LoadOptions& how,
                       const Exclusively& exclusively);
  void reload_staged(const Weights& weights, const std::vector<Layer>& layers,
                     const LoadOptions& how, const Exclusively& exclusively);

  const ReloadOptions options_;
  Gate gate_;
  Ledger ledger_;
  std::atomic<bool> reloading_ = false;
  std::vector<Device*> devices_;
};

}  // namespace towline
