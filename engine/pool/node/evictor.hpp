#pragma once

#include <shared_mutex>

#include <towline/engine/pool/node/node_context.hpp>

namespace towline::pooling {

/// Makes room on a node, by dropping spare copies and one side of what is both in memory and on
/// disk. Whoever needs room calls it: NodeServer's workers and jobs, the store's server, the
/// drainer and ShareMaintainer. Any thread may use it, and it may wait for other nodes.
class Evictor {
 public:
  /// `node` must outlive the evictor.
  explicit Evictor(NodeContext& node) : node_(node) {}

  /// Takes `size` bytes of a quota for `name`. Throws ResourceError if they cannot be freed.
  Quota::ChargePtr take(Quota& quota, const std::string& name, uint64_t size);

  /// Runs work that fills reclaimable room. Its waits throw CancelledError when that room is
  /// needed.
  void in_background(const std::function<void()>& work);

  /// Drops a share once other nodes have confirmed that they keep `copies` of each of its extents,
  /// and returns whether it did. Two nodes that ask each other at the same time both keep theirs.
  bool drop_if_replicated(const VersionRecord& record, Arc arc, uint64_t copies);

 private:
  void evict(const EvictionCandidate& victim, Quota::Medium medium);

  NodeContext& node_;
  /// This counts the threads that are waiting to make room.
  std::atomic<int> waiting_ = 0;
  /// An eviction holds this lock exclusively, and background work holds it shared.
  std::shared_mutex making_room_;
};

/// Writes a share that is in memory to the data folder, or repairs the file that it already has.
void save_share(NodeContext& node, Evictor& evictor, const HeldVersion& version, Arc arc);

}  // namespace towline::pooling
