#pragma once

#include <towline/engine/offload/initializer.hpp>
#include <towline/engine/offload/work_queue.hpp>
#include <towline/engine/pool/pool.hpp>
#include <towline/transport/group.hpp>

namespace towline {

struct OffloadOptions {
  struct Publication {
    Pool pool;
    std::string name;
  };

  /// Where every tensor's values come from. Without one, they are the model's own.
  std::shared_ptr<const Source> source = {};
  /// How many blocks to fetch ahead of the one that is running. By default 1, or up to 2 as
  /// `budget` allows.
  std::optional<size_t> prefetch = {};
  /// The paths of the modules to stream, in the order that they run.
  std::vector<std::string> blocks = {};
  /// Weights in them that are not to be streamed: those in whose name one of these is found, as
  /// whole components. "norm" and "0.norm.weight" are both in "h.0.norm.weight".
  std::vector<std::string> resident = {};
  /// Where the model is to run; by default, where its parameters are. The tensors that stay
  /// resident move there, and back on `detach`.
  std::optional<c10::Device> device = {};
  /// The most bytes that slots and resident tensors may take there.
  std::optional<uint64_t> budget = {};
  /// The most bytes of blocks to hold in host memory. What is spare caches remote blocks.
  std::optional<uint64_t> host_budget = {};

  // With no source and neither of these, the blocks move to host memory, where they can be changed.

  /// Publishes the model's values block by block, and takes that version as the source.
  std::optional<Publication> publish = {};
  /// Each rank keeps a shard of every block. Then making the streamer and `detach` are collectives.
  std::optional<Group> group = {};
  /// Collects the shards by the group's all-gather, and not by one-sided reads. The ranks must then
  /// run the same blocks, and the group can do nothing else until `detach`.
  bool all_gather = false;

  // Neither of these goes with a source.

  /// Makes the values of the tensors that are on `meta`, on the host.
  std::optional<Initializer> init = {};
  /// Called once for each parameter as it is packed. From then on the parameter has the dtype,
  /// shape, strides and values of the result. It must not change `values`.
  std::function<at::Tensor(const std::string& name, const at::Tensor& values)> transform = {};

  /// Patterns for `find_adjacent`. Each list must lie in one block, or outside all.
  Adjacent adjacent = {};
  /// Work to run in place of waiting for a block.
  std::shared_ptr<WorkQueue> deferred = {};
  /// Runs each call that autograd makes to the streamer. An interpreter can translate errors here.
  std::function<void(const std::function<void()>&)> around_backward = {};
  /// Whether it is an error that a source has more blocks than the model, or more tensors in one of
  /// its layers.
  bool strict = true;
};

}  // namespace towline
