#pragma once

#include <mutex>

#include <towline/engine/reload/intake.hpp>

namespace towline {

/// Of the reload under way, or else of the last.
struct ReloadProgress {
  /// To be received, and received into the model or its staged copy so far.
  uint64_t bytes_expected = 0;
  uint64_t bytes_loaded = 0;
  /// Held beside the model's own tensors, on their devices: now, and at the most.
  uint64_t bytes_held = 0;
  uint64_t peak_bytes_held = 0;
};

/// A layer, and the version that it holds: 0 before any reload, and none while it is half written.
using LayerVersion = std::pair<std::string, std::optional<uint64_t>>;

/// Which layers hold which version, and how far a reload is. One thread writes, and any may read.
class Ledger {
 public:
  /// Takes `layers` for the model's, and leaves in it those that `weights` is still to fill: all,
  /// unless this resumes a reload of the same.
  std::vector<Layer> outstanding(std::vector<Layer> layers, const Weights& weights);

  void begin(uint64_t expected);
  void add_loaded(uint64_t bytes);
  void set_held(uint64_t bytes);
  void tear(const std::string& layer);
  void fill(const std::string& layer, const Weights& weights);

  ReloadProgress progress() const;
  std::vector<LayerVersion> versions() const;
  /// The number that all layers hold, if they hold the same.
  std::optional<uint64_t> version() const;
  /// An IncompleteError that says which hold which, unless they hold the same.
  Status verdict() const;

 private:
  struct Line {
    std::string layer;
    std::optional<uint64_t> number = 0;
    uint64_t id = 0;
  };

  bool is_whole() const;

  mutable std::mutex mutex_;
  std::vector<Line> lines_;
  std::unordered_map<std::string, size_t> by_layer_;
  ReloadProgress progress_;
};

}  // namespace towline
