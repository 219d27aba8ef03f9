#pragma once

#include <mutex>

#include <towline/engine/reload/layers.hpp>
#include <towline/engine/reload/reloader.hpp>

namespace towline {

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
  /// True from when every layer has been filled until the model's other state has followed.
  void set_finishing(bool finishing);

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
  bool finishing_ = false;
};

}  // namespace towline
