#pragma once

#include <towline/engine/pool/node/share_reconciler.hpp>

namespace towline::pooling {

/// Has other nodes make the copies that a version lacks. Of its holders that are staying, the first
/// in the record does this. Once, soon after its start, it also takes this node's part of what the
/// pool holds. Any thread may use it. Its state belongs to its routine.
class Repairer {
 public:
  /// Both must outlive it.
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
  /// While the same versions are short among the same members, tries come ever more slowly.
  std::set<ContentId> last_short_;
  std::shared_ptr<const std::vector<NodeRecord>> last_members_;
  Duration pause_{};
  Clock::time_point next_try_;
  /// Those that the log has said cannot be repaired.
  std::set<ContentId> reported_;
  PeriodicTask task_;
};

}  // namespace towline::pooling
