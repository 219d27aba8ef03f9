#pragma once

#include <towline/engine/offload/placement/budget.hpp>
#include <towline/engine/offload/placement/initial_values.hpp>
#include <towline/engine/offload/placement/sharded_store.hpp>
#include <towline/storage/tensor/residency.hpp>

namespace towline {

/// Where each of an offloaded model's tensors is kept: in a store, or resident. One thread at a
/// time.
class PlacedWeights {
 public:
  /// Plans the memory and fills it. The model stays as it is until `commit`.
  PlacedWeights(const ModelState& model, const OffloadOptions& options);

  /// Points the model's tensors at their new places.
  void commit(const OffloadOptions& options);

  /// Where the model runs. Null for the host.
  Device* device() const { return device_; }
  const MemoryPlan& plan() const { return plan_; }
  uint64_t resident_bytes() const { return resident_bytes_; }
  const std::shared_ptr<BlockStore>& store() const { return store_; }
  /// The same, if it holds the blocks' only values, which may then be changed. Otherwise null.
  HostStore* host_store() const { return host_store_.get(); }
  /// The one that `store` reads from, if any.
  const std::shared_ptr<const Source>& source() const { return source_; }

  /// Null for a block that is resident.
  Residency* residency(size_t block) const { return residencies_[block].get(); }
  /// Points a streamed block's tensors at its home, or with none makes placeholders of them.
  void unload(size_t block) const;
  /// Host copies of those of `tensors` that are without values while the block is put away.
  NamedTensors copy_values(size_t block, NamedTensors tensors) const;
  /// Gives one such tensor its values for good, outside the budget.
  void keep_resident(size_t block, const at::Tensor& tensor);

  /// Throws unless the streamed blocks can come from `source` in place of the present one.
  void check_blocks_in(const Source& source) const;
  /// The same, for all of the model's tensors.
  void check_new_source(const Source& source) const;
  /// Puts it in that place, with no cache, and with the resident tensors as they were.
  void change_source(std::shared_ptr<const Source> source);
  void reload_resident();
  /// Changes `store` for one with as much of a cache as the host budget allows.
  void add_cache();

  /// Gives the tensors storages of their own, where they came from. Without `restore`, blocks that
  /// have no home go to `meta` instead. Returns what went amiss. If it is interrupted, call it
  /// again.
  Status return_to_model(bool restore);
  /// Copies nothing: blocks with a home stay in it, and other streamed ones go to `meta`.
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
  /// Shows the ties of a model that is filled by name. Placeholders could not be described.
  const Layout original_layout_;
  const bool strict_;
  /// Where the model runs, and where its values were and go back to. Null for the host.
  Device* const device_;
  Device* const original_device_;
  const Location host_;
  MemoryPlan plan_;
  BlockLayouts streamed_;
  uint64_t resident_bytes_ = 0;
  uint64_t cache_bytes_ = 0;
  /// By part: whether it is resident in an arena of ours, and until `commit` its place there.
  std::vector<bool> packed_;
  std::vector<TensorSet> resident_memory_;
  std::vector<std::unique_ptr<Residency>> residencies_;
  std::shared_ptr<const Source> source_;
  std::shared_ptr<BlockStore> store_;
  std::shared_ptr<HostStore> host_store_;
  std::shared_ptr<ShardedStore> shards_;
  /// Whether the blocks are read from a source, a pool or shards, and so have no home.
  const bool has_source_;
};

}  // namespace towline
