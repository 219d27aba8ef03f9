#pragma once

#include <unordered_map>

#include <towline/engine/pool/weights.hpp>
#include <towline/engine/reload/layer_loader.hpp>

namespace towline {

/// What a reloader remembers of the tensors that it has filled, so that it can update them with
/// changes alone. It keeps a few numbers for each, and none of their values. Only the thread that
/// has the model's turn to change may use it.
struct HeldTensors {
  struct HeldTensor {
    /// The `Weights::id` of the version that it holds.
    uint64_t version;
    /// A digest of the plan by which it was made, and the checksum of its bytes afterwards.
    uint64_t plan;
    uint64_t checksum;
  };

  /// The tensors are listed under the model's names.
  std::unordered_map<std::string, HeldTensor> tensors;
  /// The rate of the last dense load, or 0 if none has been long enough to tell.
  uint64_t rate = 0;
};

/// Brings to a new version those of a model's tensors for which that is quicker by their changes
/// than by a dense read. `Reloader::reload` makes one for each reload, and calls these methods in
/// order on its caller's thread.
class SparseUpdate {
 public:
  /// Asks the nodes for the changes, and holds them in host memory. No tensor changes. The
  /// arguments must outlive the update.
  SparseUpdate(const Weights& weights, const std::vector<Layer>& layers, const LoadOptions& options,
               HeldTensors& held);
  SparseUpdate(const SparseUpdate&) = delete;
  SparseUpdate& operator=(const SparseUpdate&) = delete;
  ~SparseUpdate();

  /// Returns the bytes of the changes that have been received.
  uint64_t received() const { return received_; }
  /// Returns true if any tensor has got its changes, even if there were none.
  bool has_any() const { return has_any_; }
  /// Returns the layers with only those tensors that must be read densely. A layer that has none is
  /// left out.
  std::vector<Layer> dense_layers() const;

  /// Checks each tensor against its checksum, and applies its changes if it is as it was left.
  /// Returns false if any was not, which adds it to `dense_layers`. No pass may be running. A layer
  /// that needs nothing more is reported as loaded.
  bool apply(const LayerLoader::LoadCallbacks& callbacks);

  /// Remembers what the tensors that were read densely now hold, and how fast they came.
  void note_dense_load(uint64_t bytes, Duration time);

 private:
  struct TensorGroup;

  void add_groups(const Layer& layer);
  void ask_for_changes();
  /// These leave out the groups that are always read densely.
  std::vector<TensorGroup*> sparse_groups() { return groups_where(/*is_sparse=*/true); }
  std::vector<TensorGroup*> dense_groups() { return groups_where(/*is_sparse=*/false); }
  std::vector<TensorGroup*> groups_where(bool is_sparse);
  /// Borrows the groups' tensors, and calls `work(state, group)` for each on several threads.
  template <class State, class Work>
  static void for_each_group(std::vector<TensorGroup*> groups, const Work& work);

  const Weights& weights_;
  const std::vector<Layer>& layers_;
  const LoadOptions& options_;
  HeldTensors& held_;
  uint64_t rate_ = 0;
  /// There are no groups if the version was not published with `delta`, or the path is too fast.
  std::vector<TensorGroup> groups_;
  uint64_t received_ = 0;
  bool has_any_ = false;
};

}  // namespace towline
