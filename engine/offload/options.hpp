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

  /// The source of every tensor's values. Without a source, the model's own values are used.
  std::shared_ptr<const Source> source = {};
  /// The number of blocks to fetch ahead of the running block. The default is 1. With a `budget` it
  /// is 2 if there is room for six blocks, and fewer when the budget is tighter.
  std::optional<size_t> prefetch = {};
  /// The paths of the modules to stream, in the order that they run.
  std::vector<std::string> blocks = {};
  /// Patterns for the weights in those blocks that must not be streamed. A pattern matches a name
  /// that contains it as whole components, so "norm" and "0.norm.weight" both match
  /// "h.0.norm.weight".
  std::vector<std::string> resident = {};
  /// The device on which the model is to run. The default is the device of its parameters. Resident
  /// tensors move to this device, and move back on `detach`.
  std::optional<c10::Device> device = {};
  /// The most bytes that slots and resident tensors may take on that device.
  std::optional<uint64_t> budget = {};
  /// The most bytes of blocks to hold in host memory. Any spare room caches remote blocks.
  std::optional<uint64_t> host_budget = {};

  // With no source, no `publish` and no `group`, the blocks move to host memory, where the program
  // can change them.

  /// If set, the streamer publishes the model's values block by block, and uses that version as its
  /// source.
  std::optional<Publication> publish = {};
  /// If set, each rank keeps a shard of every block. Making the streamer and `detach` are then
  /// collectives.
  std::optional<Group> group = {};
  /// If true, the shards are collected by the group's all-gather instead of one-sided reads. The
  /// ranks must then run the same blocks, and the group can do nothing else until `detach`.
  bool all_gather = false;

  // Neither `init` nor `transform` can be used with a source.

  /// Makes the values of the tensors that are on `meta`, on the host.
  std::optional<Initializer> init = {};
  /// A function that is called once for each parameter as it is packed. From then on the parameter
  /// has the dtype, shape, strides and values of the result. The function must not change `values`.
  std::function<at::Tensor(const std::string& name, const at::Tensor& values)> transform = {};

  /// Patterns for `find_adjacent`. Each list must lie in one block, or outside all blocks.
  Adjacent adjacent = {};
  /// A queue of work that the streamer runs while it would otherwise wait for a block.
  std::shared_ptr<WorkQueue> deferred = {};
  /// A wrapper that runs each call which autograd makes to the streamer. An interpreter can
  /// translate errors here.
  std::function<void(const std::function<void()>&)> around_backward = {};
  /// If true, it is an error for a source to have more blocks than the model, or more tensors in
  /// one of the model's layers.
  bool strict = true;
};

}  // namespace towline
