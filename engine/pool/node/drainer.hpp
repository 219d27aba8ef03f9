#pragma once

#include <towline/engine/pool/node/evictor.hpp>
#include <towline/engine/pool/node/share_reconciler.hpp>

namespace towline::pooling {

/// Makes sure that a node's stop loses nothing. Any thread may use it. Its calls wait, and heed the
/// thread's InterruptScope.
class Drainer {
 public:
  /// All must outlive it. `has_stores` says whether any store has a client on the node.
  Drainer(NodeContext& node, Evictor& evictor, ShareReconciler& reconciler,
          std::function<bool()> has_stores)
      : node_(node),
        evictor_(evictor),
        reconciler_(reconciler),
        has_stores_(std::move(has_stores)) {}

  /// As `PoolNode::drain`.
  bool drain(Duration timeout);
  std::vector<VersionInfo> at_stake() const;

  /// Does the same for a draft that is sealed while the node is leaving. Throws if it cannot.
  void preserve_draft(ContentId content);

 private:
  /// One round over the node's versions.
  struct DrainPass {
    /// How many copies other nodes must have, or else the share must be on this node's disk.
    uint64_t copies = 1;
    /// Whether a share that is on disk is handed over too, so that it can be read meanwhile.
    bool even_from_disk = false;
    std::optional<std::vector<NodeCapacity>> candidates = {};
    std::set<std::string> silent = {};
    /// The versions that readers cannot get whole from other nodes.
    std::set<ContentId> only_here = {};
    uint64_t handed_over = 0;
    uint64_t written = 0;
  };

  using Failures = std::vector<std::pair<std::shared_ptr<const VersionRecord>, Status>>;

  /// A version may be there twice: with its replicas, and with its other copies.
  std::vector<HeldVersion> in_order_of_need() const;
  Failures preserve_all(DrainPass pass);
  /// Whether other nodes have written these extents, as they do when all stop together.
  bool is_on_other_disks(const VersionRecord& record, Arc arc, const DrainPass& pass);
  /// Returns why it could not, if a share is then neither elsewhere nor on disk.
  Status preserve(const HeldVersion& version, DrainPass& pass);
  /// A node that has been silent in this pass is not asked again, and counts as silent.
  ShareSurvey ask_others(const VersionRecord& record, std::set<std::string> addresses,
                         const DrainPass& pass);
  /// The shares that other nodes confirm.
  VersionRecord confirmed_copies(const HeldVersion& version, DrainPass& pass);
  void hand_over(const HeldVersion& version, std::span<const Arc> arcs, VersionRecord others,
                 uint64_t copies, DrainPass& pass);
  void keep_on_disk(const HeldVersion& version, Arc arc, DrainPass& pass);
  bool is_needed();

  NodeContext& node_;
  Evictor& evictor_;
  ShareReconciler& reconciler_;
  const std::function<bool()> has_stores_;

  /// Held through each pass, and guards the three after it.
  std::mutex pass_mutex_;
  /// The nodes that were given a part of each version, which its record may not show yet.
  std::map<ContentId, std::set<std::string>> recipients_;
  std::set<std::shared_ptr<ShareFile>> checked_;
  /// The versions that readers can get whole from other nodes.
  std::set<ContentId> elsewhere_;

  mutable std::mutex mutex_;
  std::vector<VersionInfo> at_stake_;
};

}  // namespace towline::pooling
