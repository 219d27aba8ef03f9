#pragma once

#include <towline/engine/pool/node/share_reconciler.hpp>

namespace towline::pooling {

/// Has other nodes make the copies that a version lacks. Of the version's holders that are not
/// draining, the first in the record does this. Once, soon after the node starts, the repairer also
/// takes this node's fair part of what the pool holds.
///
/// PoolNode only creates and destroys it. It runs on its own thread, which owns all of its state.
class Repairer {
 public:
  /// `node` and `reconciler` must outlive the repairer.
  Repairer(NodeContext& node, ShareReconciler& reconciler);

 private:
  void run();
  void repair_all();
  /// Brings the version up to `copies`, and returns whether it had anything copied.
  bool repair(const VersionRecord& record, uint64_t copies, std::vector<NodeCapacity>& candidates);
  void rebalance();

  NodeContext& node_;
  ShareReconciler& reconciler_;
  const uint64_t joined_ = wall_time();
  const Clock::time_point started_ = Clock::now();
  bool rebalanced_ = false;
  /// These four slow the retries down while the same versions lack copies among the same members.
  std::set<ContentId> last_short_;
  std::shared_ptr<const std::vector<NodeRecord>> last_members_;
  Duration pause_{};
  Clock::time_point next_try_;
  /// The log has already said that these versions cannot be repaired.
  std::set<ContentId> reported_;
  PeriodicTask task_;
};

}  // namespace towline::pooling
