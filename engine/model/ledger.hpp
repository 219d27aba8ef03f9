#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include <towline/common/error.hpp>

namespace towline {

/// A layer, and the version that it holds: 0 before any reload, and none while it is half written.
using LayerVersion = std::pair<std::string, std::optional<uint64_t>>;

/// Which of a model's layers hold which version. One thread at a time.
class Ledger {
 public:
  /// What a layer was filled from.
  struct Stamp {
    uint64_t number = 0;
    /// Tells apart versions of different names or pools that have the same number.
    uint64_t id = 0;
    /// Tells apart reloaders, whose slices and transforms may make different values of one version.
    uint64_t loader = 0;

    bool operator==(const Stamp&) const = default;
  };

  /// Notes the patterns of the tensors that a load is about to leave out. If an earlier load
  /// failed, it throws IncompleteError for one which that load did not leave out too.
  void note_skipped(const std::vector<std::string>& patterns);
  /// Takes `layers` for the model's, and says which of them are to be filled from `next`. That is
  /// all of them, unless this resumes a reload that failed.
  std::vector<bool> begin(const std::vector<std::string>& layers, const Stamp& next);
  void tear(const std::string& layer);
  void fill(const std::string& layer, const Stamp& stamp);

  /// Marks the model as unfit to run, whatever its layers hold, until `end_fault` or `reset`.
  void set_fault(std::string why);
  void end_fault();
  /// Records that all of the model holds the version `number`.
  void reset(uint64_t number);

  /// In the model's order. It is empty unless a reload made the last change.
  std::vector<LayerVersion> versions() const;
  /// The number that all layers hold, if they hold the same.
  std::optional<uint64_t> version() const;
  /// An IncompleteError that says which layers hold which version, unless they hold the same.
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
  /// The whole model's number, while there are no lines.
  uint64_t number_ = 0;
  std::string fault_;
  std::vector<std::string> skipped_;
  /// Every request asks for the verdict, so it is kept until the next change.
  mutable std::optional<Status> verdict_;
};

}  // namespace towline
