#pragma once

#include <atomic>
#include <mutex>

#include <towline/transport/runtime/runtime.hpp>

namespace towline {

class Connection;

/// A connection's data path: its backlog, and the link that drains it. When that link has no
/// carrier left and the backend was left to `auto`, a fallback one on `tcp` drains the same backlog
/// until the first has mended. Any thread may use it.
class Route {
 public:
  /// `connection` owns this route.
  Route(Connection& connection, Runtime& runtime);

  /// Blocks until the best backend that works on both sides is linked. Before any other call but
  /// `close`.
  void establish();

  /// The link that was chosen, which plans are prepared for and keys are imported by.
  Link& link() const { return *chosen_.link; }
  const std::string& chosen_backend() const { return chosen_.backend; }

  /// What is in use now.
  std::string backend() const { return in_use().backend; }
  std::string describe() const;

  WakeScope submit(const std::shared_ptr<Job>& job, bool urgent);
  /// As `Link::attend`.
  void attend(const Event& ended) const { in_use().link->attend(ended); }
  /// Ends a job early with `why`, sparing the others.
  void stop(const std::shared_ptr<Job>& job, const Status& why);
  /// The same, but its slices that are out are left to land.
  void drain(const std::shared_ptr<Job>& job, const Status& why) { backlog_->fail(job, why); }
  /// Ends every job, present and future.
  void close(const Status& why);

 private:
  struct Path {
    std::string backend;
    std::shared_ptr<Link> link;
  };

  const Path& in_use() const { return on_fallback_ ? fallback_ : chosen_; }
  /// Links `backend`, and keeps it in `path`. Throws the reason why not.
  void connect(Path& path, const std::string& backend);
  LinkSetup setup_for(const std::string& backend);
  // These run on the control thread.
  void reach_changed(const Status& lost);
  void use_fallback();

  Connection& connection_;
  Runtime& runtime_;
  const std::shared_ptr<Backlog> backlog_ = std::make_shared<Backlog>();
  std::atomic<bool> on_fallback_ = false;
  // These belong to the control thread.
  Timer recovery_timer_;
  bool dialing_fallback_ = false;

  mutable std::mutex mutex_;
  Status closed_;
  /// Each is set once.
  Path chosen_;
  Path fallback_;
  std::string skipped_backends_;
  /// Why the chosen link carries nothing now.
  Status lost_;
};

}  // namespace towline
