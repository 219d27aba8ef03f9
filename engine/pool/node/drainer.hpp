#pragma once

#include <towline/engine/pool/node/evictor.hpp>
#include <towline/engine/pool/node/share_reconciler.hpp>

namespace towline::pooling {

/// Makes sure that a node's stop loses no version, by handing its shares over to other nodes or
/// writing them to disk. `PoolNode::drain` calls it on the user's thread, and NodeServer calls it
/// when it seals a draft. Any thread may use it. Its calls wait, and heed the thread's
/// InterruptScope.
class Drainer {
 public:
  /// The references must outlive the drainer. `has_stores` says whether a store has a client here.
  Drainer(NodeContext& node, Evictor& evictor, ShareReconciler& reconciler,
          std::function<bool()> has_stores)
      : node_(node),
        evictor_(evictor),
        reconciler_(reconciler),
        has_stores_(std::move(has_stores)) {}

  /// These two implement the methods of the same names in PoolNode.
  bool drain(Duration timeout);
  std::vector<VersionInfo> at_stake() const;

  /// Preserves a draft that is sealed while the node is leaving. Throws if it cannot.
  void preserve_draft(ContentId content);

 private:
  /// Holds the goal and the findings of one pass over the node's versions.
  struct DrainPass {
    /// Other nodes must have this many copies of a share, or else it must be on this node's disk.
    uint64_t copies = 1;
    /// True if a share on disk is handed over too, so that it can be read while the node is away.
    bool even_from_disk = false;
    std::optional<std::vector<NodeCapacity>> candidates = {};
    std::set<std::string> silent = {};
    /// Readers cannot get these versions whole from other nodes.
    std::set<ContentId> only_here = {};
    uint64_t handed_over = 0;
    uint64_t written = 0;
  };

  using Failures = std::vector<std::pair<std::shared_ptr<const VersionRecord>, Status>>;

  /// Returns the sealed shares, the most important first. A version may appear twice: once with its
  /// replicas, and once with its other copies.
  std::vector<HeldVersion> in_order_of_need() const;
  Failures preserve_all(DrainPass pass);
  /// Returns true if other nodes have these extents on disk, as they do when all stop together.
  bool is_on_other_disks(const VersionRecord& record, Arc arc, const DrainPass& pass);
  /// Hands a version's shares over, or writes them to disk. Returns the failure if a share ends up
  /// neither on another node nor on disk.
  Status preserve(const HeldVersion& version, DrainPass& pass);
  /// Asks other nodes what they hold. A node that was silent earlier in this pass is not asked
  /// again, and counts as silent.
  ShareSurvey ask_others(const VersionRecord& record, std::set<std::string> addresses,
                         const DrainPass& pass);
  /// Returns the record with only the shares that other nodes confirm they will keep.
  VersionRecord confirmed_copies(const HeldVersion& version, DrainPass& pass);
  void hand_over(const HeldVersion& version, std::span<const Arc> arcs, VersionRecord others,
                 uint64_t copies, DrainPass& pass);
  void keep_on_disk(const HeldVersion& version, Arc arc, DrainPass& pass);
  /// Returns true while a reader, a publisher or a store may still depend on this node.
  bool is_needed();

  NodeContext& node_;
  Evictor& evictor_;
  ShareReconciler& reconciler_;
  const std::function<bool()> has_stores_;

  /// This mutex is held through each pass, and guards the three members after it.
  std::mutex pass_mutex_;
  /// These nodes were given a part of each version. The version's record may not show that yet.
  std::map<ContentId, std::set<std::string>> recipients_;
  /// The drain has written or scanned these files, and does not read them again.
  std::set<std::shared_ptr<ShareFile>> checked_;
  /// Readers can get these versions whole from other nodes.
  std::set<ContentId> elsewhere_;

  mutable std::mutex mutex_;
  std::vector<VersionInfo> at_stake_;
};

}  // namespace towline::pooling
