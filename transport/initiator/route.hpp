#pragma once

#include <atomic>
#include <mutex>

#include <towline/transport/runtime/runtime.hpp>

namespace towline {

class Connection;

/// A route is a connection's data path: its backlog, and the link that drains the backlog. If that
/// link has no path left and the backend is `auto`, a fallback link on `tcp` drains the same
/// backlog until the first link has recovered.
///
/// `Agent::connect` establishes the route on the user's thread. Operation, Pipeline and Reordering
/// submit jobs from any thread. The control thread switches between the two links.
class Route {
 public:
  /// `connection` owns this route.
  Route(Connection& connection, Runtime& runtime);

  /// Blocks until the best backend that works on both sides is linked. Only `close` may be called
  /// before it.
  void establish();

  /// Returns the link that `establish` chose. Batches are prepared for this link, and it imports
  /// the keys.
  Link& link() const { return *chosen_.link; }
  const std::string& chosen_backend() const { return chosen_.backend; }

  /// These describe the link that is in use now, which may be the fallback.
  std::string backend() const { return in_use().backend; }
  std::string describe() const;

  WakeScope submit(const std::shared_ptr<Job>& job, bool urgent);
  /// Calls `Link::attend` on the link that is in use.
  void attend(const Event& ended) const { in_use().link->attend(ended); }
  /// Ends one job early with `why`, and leaves the other jobs alone.
  void stop(const std::shared_ptr<Job>& job, const Status& why);
  /// Ends a job like `stop`, but lets its slices that are in flight land.
  void drain(const std::shared_ptr<Job>& job, const Status& why) { backlog_->fail(job, why); }
  /// Ends every job, present and future.
  void close(const Status& why);

 private:
  struct NamedLink {
    std::string backend;
    std::shared_ptr<Link> link;
  };

  const NamedLink& in_use() const { return on_fallback_ ? fallback_ : chosen_; }
  /// Connects a link on `backend` and stores it in `named`, or throws the reason why it cannot.
  void connect(NamedLink& named, const std::string& backend);
  LinkSetup setup_for(const std::string& backend);
  // These three run on the control thread.
  void reach_changed(const Status& lost);
  /// Closes the connection once jobs have waited too long for a link. An idle connection stays
  /// open.
  void await_recovery(int timeouts_waited);
  void use_fallback();

  Connection& connection_;
  Runtime& runtime_;
  const std::shared_ptr<Backlog> backlog_ = std::make_shared<Backlog>();
  std::atomic<bool> on_fallback_ = false;
  // These two belong to the control thread.
  Timer recovery_timer_;
  bool dialing_fallback_ = false;

  mutable std::mutex mutex_;
  Status closed_;
  /// Each of the two links is set once.
  NamedLink chosen_;
  NamedLink fallback_;
  std::string skipped_backends_;
  /// Why the chosen link carries nothing now. It is ok while that link works.
  Status lost_;
};

}  // namespace towline
