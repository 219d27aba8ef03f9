#pragma once

#include <atomic>

#include <towline/transport/stall_watch.hpp>
#include <towline/transport/streams/request.hpp>
#include <towline/transport/streams/shortcut.hpp>
#include <towline/transport/wakeup.hpp>

namespace towline::streams {

/// The initiator's end of one stream. Its state belongs to its lane's thread; any thread may call
/// it.
class Requester : public std::enable_shared_from_this<Requester> {
 public:
  struct Setup {
    std::shared_ptr<Backlog> backlog;
    /// Null between hosts.
    std::shared_ptr<Shortcut> shortcut;
    Duration patience;
    /// Runs when the socket breaks, or moves nothing for `patience` while it has work.
    std::function<void(Status)> on_failure;
  };

  Requester(Loop& lane, Descriptor socket, bool express, Setup setup);

  void wake();
  void rest() { resting_ = true; }
  /// Lets go of a failed job's memory at once: its slices run to their end on spare buffers.
  /// Those that the owner is to fetch can only be waited for.
  void abandon(const std::shared_ptr<Job>& job);
  void close();

 private:
  friend StallWatch;

  bool busy() const { return !requests_.empty(); }
  void schedule();
  void pump();
  Status send_requests();
  Status receive_answers();
  void fail(const Status& why);
  void shut();

  Loop& lane_;
  Watch socket_;
  StallWatch stalls_;
  const bool express_;
  const Setup setup_;
  Wakeup wakeup_;
  std::atomic<bool> resting_ = false;

  /// Unanswered, oldest first. Only the last can be partly sent.
  std::pmr::deque<Request> requests_{recycler()};
  Load load_;
};

}  // namespace towline::streams
