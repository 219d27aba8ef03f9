#pragma once

#include <shared_mutex>

#include <towline/engine/pool/node/node_context.hpp>

namespace towline::pooling {

/// Makes room on a node, by giving up spare copies and whatever is both in memory and on disk.
/// Any thread may use it.
class Evictor {
 public:
  /// `node` must outlive it.
  explicit Evictor(NodeContext& node) : node_(node) {}

  /// Takes `size` bytes of a quota for `name`. Throws ResourceError if they cannot be freed.
  Quota::ChargePtr take(Quota& quota, const std::string& name, uint64_t size);

  /// Runs work that fills reclaimable room. Its waits throw CancelledError when that room is
  /// needed.
  void in_background(const std::function<void()>& work);

  /// Drops a share, once other nodes have confirmed that they keep `copies` of each of its extents.
  /// Two nodes that ask each other at the same time both keep theirs.
  bool drop_if_replicated(const VersionRecord& record, Arc arc, uint64_t copies);

 private:
  void evict(const EvictionCandidate& victim, Quota::Medium medium);

  NodeContext& node_;
  /// How many threads are waiting to make room.
  std::atomic<int> waiting_ = 0;
  /// Background work shares it.
  std::shared_mutex making_room_;
};

/// Writes a share that is in memory to the data folder, or mends the file that it has.
void save_share(NodeContext& node, Evictor& evictor, const HeldVersion& version, Arc arc);

}  // namespace towline::pooling
