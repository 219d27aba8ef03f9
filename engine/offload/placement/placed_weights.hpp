#pragma once

#include <towline/engine/offload/placement/budget.hpp>
#include <towline/engine/offload/placement/initial_values.hpp>
#include <towline/engine/offload/placement/sharded_store.hpp>
#include <towline/storage/tensor/residency.hpp>

namespace towline {

/// Decides and tracks where each tensor of an offloaded model is kept, which is either in a
/// BlockStore or resident on the model's device.
///
/// StreamerState owns this object, and HostEditTracker reads it. After construction, both call it
/// on whichever thread holds the streamer's lock.
class PlacedWeights {
 public:
  /// Plans the memory and fills it. The model does not change until `commit`.
  PlacedWeights(const ModelState& model, const OffloadOptions& options);

  /// Points the model's tensors at their new places.
  void commit(const OffloadOptions& options);

  /// Returns the device on which the model runs, or null for the host.
  Device* device() const { return device_; }
  const MemoryPlan& plan() const { return plan_; }
  uint64_t resident_bytes() const { return resident_bytes_; }
  const std::shared_ptr<BlockStore>& store() const { return store_; }
  /// Returns the store if it holds the blocks' only values in host memory, where the program may
  /// change them. Otherwise returns null.
  HostStore* host_store() const { return host_store_.get(); }
  /// Returns the source that the store reads from, or null if it has none.
  const std::shared_ptr<const Source>& source() const { return source_; }

  /// Returns a streamed block's Residency, or null for a resident block.
  Residency* residency(size_t block) const { return residencies_[block].get(); }
  /// Points a streamed block's tensors at its host copy. If the block has no host copy, the tensors
  /// become placeholders.
  void unload(size_t block) const;
  /// Returns host copies of those of `tensors` that are placeholders while the block is unloaded.
  NamedTensors copy_values(size_t block, NamedTensors tensors) const;
  /// Makes one such placeholder resident for good. Its memory is outside the budget.
  void keep_resident(size_t block, const at::Tensor& tensor);

  /// Throws unless `source` can supply the streamed blocks in place of the present source.
  void check_blocks_in(const Source& source) const;
  /// Throws unless `source` can supply all of the model's tensors.
  void check_new_source(const Source& source) const;
  /// Makes `source` the source of the streamed blocks. This drops the cache, and leaves the
  /// resident tensors as they were.
  void change_source(std::shared_ptr<const Source> source);
  /// Reads the resident tensors again from the present source.
  void reload_resident();
  /// Puts a cache in front of the store, as large as the host budget allows.
  void add_cache();

  /// Gives the tensors storages of their own again, on the device that they came from. Without
  /// `restore`, blocks that have no host copy go to `meta` instead. Returns any failure that did
  /// not stop it. If it is interrupted, call it again.
  Status return_to_model(bool restore);
  /// Lets go of the streamed blocks without copying. A block with a host copy stays in that copy,
  /// and the other streamed blocks go to `meta`.
  void abandon();

 private:
  void check_model_of(const Source& source) const;
  void plan_layouts(const OffloadOptions& options);
  void publish(const OffloadOptions::Publication& publication, InitialValues& initial);
  void fill(const OffloadOptions& options, InitialValues& initial);
  bool is_streamed(size_t part) const { return part < streamed_.size() && streamed_[part]; }
  bool must_pack(const ModelPart& part, const OffloadOptions& options) const;
  void restore_block(size_t block);

  Partition parts_;
  const ModelState model_;
  /// The model's layout before offloading, which shows the ties of a model that is filled by name.
  /// It is kept because placeholders cannot be described.
  const Layout original_layout_;
  const bool strict_;
  /// The device on which the model runs, and the device that its values came from and go back to.
  /// Null means the host.
  Device* const device_;
  Device* const original_device_;
  const Location host_;
  MemoryPlan plan_;
  BlockLayouts streamed_;
  uint64_t resident_bytes_ = 0;
  uint64_t cache_bytes_ = 0;
  /// Whether each part is resident in an arena that this object allocated. `resident_memory_` holds
  /// each part's place in the arena until `commit`.
  std::vector<bool> packed_;
  std::vector<TensorSet> resident_memory_;
  std::vector<std::unique_ptr<Residency>> residencies_;
  std::shared_ptr<const Source> source_;
  std::shared_ptr<BlockStore> store_;
  std::shared_ptr<HostStore> host_store_;
  std::shared_ptr<ShardedStore> shards_;
  /// True if the blocks are read from a source, a pool or shards, and so have no host copy.
  const bool has_source_;
};

}  // namespace towline
