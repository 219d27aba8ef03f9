#pragma once

#include <deque>

#include <towline/engine/pool/node/node_context.hpp>

namespace towline::pooling {

/// Keeps a node's shares and the directory in step. It enters the shares in their records, and
/// frees what is neither listed nor pinned, but never while the directory is out of reach. When the
/// directory has lost its keys, it lists the node's versions again.
/// Any thread may use it. Its state belongs to its routines.
class ShareReconciler {
 public:
  /// The node must have registered, and must outlive it. `restarted` says that it or its directory
  /// began with what an earlier run left.
  ShareReconciler(NodeContext& node, bool restarted);
  ~ShareReconciler() { stop(); }

  /// Ends when a sweep that had not begun is over.
  Event sweep();
  void stop();

  /// After an outage of the directory, nodes and pins have until then to come back.
  Clock::time_point settles_at() const { return settles_at_; }
  /// How the last attempt to reach the directory went.
  Status contact() const;

 private:
  void watch_versions();
  void watch_members();
  void run();
  /// False if it has to begin again.
  bool catch_up();
  void note_registration(Listings::NodeRegistration registration);
  // These two return false if the directory has changed meanwhile.
  bool reconcile_listed(const HeldVersion& version, const VersionRecord& listed,
                        Directory::Revision revision);
  bool reconcile_unlisted(const HeldVersion& version, bool pinned);
  /// The record with this node's shares as they are, and without those that others have replaced.
  VersionRecord with_own_shares(VersionRecord record, const HeldVersion& version) const;
  void store_record(const HeldVersion& version, VersionRecord record);

  NodeContext& node_;
  const bool restarted_;
  /// True when the directory may have changed. While it is false, a sweep can skip reading that.
  std::atomic<bool> stale_ = true;
  std::atomic<Clock::time_point> settles_at_ = {};
  std::optional<Listings::NodeRegistration> registration_;
  Directory::Revision swept_ = 0;
  std::shared_ptr<const std::vector<NodeRecord>> members_;
  /// The contents that the next sweep looks at. Unlisted ones stay here until they are freed.
  std::set<ContentId> pending_;
  /// Until when each unlisted content is kept for the pins that it had before an outage.
  std::map<ContentId, Clock::time_point> kept_until_;
  /// The latest removals, for a directory that loses its keys while some holder has not heard.
  std::deque<VersionRecord> removed_;
  bool retract_ = false;
  Directory::Revision versions_seen_ = 0;
  Directory::Revision members_seen_ = 0;
  mutable std::mutex contact_mutex_;
  Status contact_;
  PeriodicTask sweeping_;
  PeriodicTask watching_versions_;
  PeriodicTask watching_members_;
};

}  // namespace towline::pooling
