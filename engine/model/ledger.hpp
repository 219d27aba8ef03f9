#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include <towline/common/error.hpp>

namespace towline {

/// A layer's name, and the version that the layer holds. The version is 0 before any reload, and
/// empty while the layer is half written.
using LayerVersion = std::pair<std::string, std::optional<uint64_t>>;

/// Records which version each of a model's layers holds. Only one thread may use it at a time.
class Ledger {
 public:
  /// Identifies the values that a layer was filled with.
  struct Stamp {
    uint64_t number = 0;
    /// Distinguishes versions that have the same number but different names or pools.
    uint64_t id = 0;
    /// Distinguishes reloaders, whose slices and transforms may make different values of one
    /// version.
    uint64_t loader = 0;

    bool operator==(const Stamp&) const = default;
  };

  /// Records the patterns of the tensors that a load is about to skip. If an earlier load failed,
  /// this throws IncompleteError for a pattern that the failed load did not skip too.
  void note_skipped(const std::vector<std::string>& patterns);
  /// Makes `layers` the model's list of layers, and returns which of them must be filled from
  /// `next`. All of them must, unless this call resumes a reload that failed.
  std::vector<bool> begin(const std::vector<std::string>& layers, const Stamp& next);
  /// Records that a layer is being overwritten, and so holds no whole version.
  void tear(const std::string& layer);
  /// Records that a layer now holds the values of `stamp`.
  void fill(const std::string& layer, const Stamp& stamp);

  /// Marks the model as unfit to run, whatever its layers hold, until `end_fault` or `reset`.
  void set_fault(std::string why);
  void end_fault();
  /// Records that the whole model holds the version `number`.
  void reset(uint64_t number);

  /// Returns each layer's version, in the model's order. The result is empty unless a reload made
  /// the last change.
  std::vector<LayerVersion> versions() const;
  /// Returns the version that all layers hold, or nothing if they differ or a fault is set.
  std::optional<uint64_t> version() const;
  /// Returns ok if the model may run. Otherwise returns an IncompleteError that gives the fault, or
  /// says which layers hold which version.
  const Status& verdict() const;

 private:
  struct LayerStamp {
    std::string layer;
    std::optional<Stamp> stamp;
  };

  bool layers_agree() const;
  Status make_verdict() const;

  std::vector<LayerStamp> stamps_;
  std::unordered_map<std::string, size_t> by_layer_;
  /// The whole model's version, which applies while `stamps_` is empty.
  uint64_t number_ = 0;
  std::string fault_;
  std::vector<std::string> skipped_;
  /// The cached verdict. Every request asks for it, so it is kept until the next change.
  mutable std::optional<Status> verdict_;
};

}  // namespace towline
