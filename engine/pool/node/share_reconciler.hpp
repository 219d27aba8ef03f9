#pragma once

#include <deque>

#include <towline/engine/pool/node/node_context.hpp>

namespace towline::pooling {

/// Keeps a node's shares and the directory in step, in passes called sweeps. A sweep enters the
/// shares in their records, and frees what is neither listed nor pinned, but never while the
/// directory is out of reach. When the directory has lost its keys, it lists the node's versions
/// again.
///
/// Sweeps run on a thread of their own, and two more threads watch the directory for changes.
/// NodeServer, Drainer and Repairer ask for sweeps, and any thread may call the public methods.
class ShareReconciler {
 public:
  /// `node` must have registered, and must outlive the reconciler. `restarted` is true if the node
  /// or its directory began with what an earlier run left.
  ShareReconciler(NodeContext& node, bool restarted);
  ~ShareReconciler() { stop(); }

  /// Asks for a sweep. The event ends when a sweep that began after this call is over.
  Event sweep();
  void stop();

  /// Returns the time until which nodes and pins may come back after an outage of the directory.
  Clock::time_point settles_at() const { return settles_at_; }
  /// Returns the outcome of the last attempt to reach the directory.
  Status contact() const;

 private:
  void watch_versions();
  void watch_members();
  void run();
  /// Applies the directory's changes since the last sweep. Returns false if it must begin again.
  bool catch_up();
  void note_registration(Listings::NodeRegistration registration);
  // These two return false if the directory has changed meanwhile.
  bool reconcile_listed(const HeldVersion& version, const VersionRecord& listed,
                        Directory::Revision revision);
  bool reconcile_unlisted(const HeldVersion& version, bool pinned);
  /// Returns the record with this node's shares as they are now, and without the shares of absent
  /// nodes that others have replaced.
  VersionRecord with_own_shares(VersionRecord record, const HeldVersion& version) const;
  void store_record(const HeldVersion& version, VersionRecord record);

  NodeContext& node_;
  const bool restarted_;
  /// True when the directory may have changed. While false, a sweep can skip reading it.
  std::atomic<bool> stale_ = true;
  std::atomic<Clock::time_point> settles_at_ = {};
  std::optional<Listings::NodeRegistration> registration_;
  Directory::Revision swept_ = 0;
  std::shared_ptr<const std::vector<NodeRecord>> members_;
  /// The next sweep looks at these contents. Unlisted ones stay here until they are freed.
  std::set<ContentId> pending_;
  /// Each of these unlisted contents is kept until its time, so that the pins that it had before an
  /// outage can come back.
  std::map<ContentId, Clock::time_point> kept_until_;
  /// These are the latest removals. They are repeated to a directory that has lost its keys, so
  /// that a holder which missed one cannot bring the version back.
  std::deque<VersionRecord> removed_;
  /// True if the directory has lost its keys, and has yet to be told of `removed_`.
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
