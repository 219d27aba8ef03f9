#pragma once

#include <towline/transport/stall_watch.hpp>
#include <towline/transport/tcp/backlog.hpp>

namespace towline::tcp {

/// The initiator's end of one stream. Its state belongs to its lane's thread; any thread may call
/// it.
class Requester : public std::enable_shared_from_this<Requester> {
 public:
  /// `on_failure` runs when the socket breaks, or moves nothing for `patience` while it has work.
  Requester(Loop& lane, Descriptor socket, std::shared_ptr<Backlog> backlog, Duration patience,
            std::function<void(Status)> on_failure);

  /// The backlog has work.
  void wake();
  /// Lets go of a failed job's memory at once. Its slices run to their end on spare buffers.
  void abandon(const std::shared_ptr<Job>& job);
  void close();

 private:
  friend StallWatch;

  bool busy() const { return !slices_.empty(); }
  void pump();
  Status send_requests();
  Status receive_answers();
  void fail(const Status& why);
  void shut();

  Loop& lane_;
  Watch socket_;
  StallWatch stalls_;
  Timer grace_;
  std::shared_ptr<Backlog> backlog_;
  std::function<void(Status)> on_failure_;

  /// Unanswered, oldest first. Only the last can be partly sent.
  std::deque<Slice> slices_;
  uint64_t bytes_in_flight_ = 0;
};

}  // namespace towline::tcp
