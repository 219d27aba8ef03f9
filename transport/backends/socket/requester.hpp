#pragma once

#include <atomic>

#include <towline/transport/backends/socket/direct_copier.hpp>
#include <towline/transport/backends/socket/slice_request.hpp>
#include <towline/transport/event.hpp>
#include <towline/transport/io/stall_watch.hpp>
#include <towline/transport/io/wakeup.hpp>

namespace towline::sockets {

/// The initiator's end of one stream. It takes slices from the backlog, sends their requests and
/// receives the answers. `StreamLink` calls it from any thread, and its state belongs to its lane.
class Requester : public std::enable_shared_from_this<Requester> {
 public:
  /// `urgent_stream` is the link's urgent stream, or null if this is that stream. `copier` is null
  /// for `tcp`.
  Requester(Loop& lane, Descriptor socket, std::shared_ptr<Requester> urgent_stream,
            LinkSetup setup, std::shared_ptr<DirectCopier> copier, Duration stall_timeout);

  void wake();
  /// Works like `wake`, but runs on the calling thread if the lane is free.
  void wake_here();
  /// Polls for answers on the calling thread, until `ended` is done or a moment has passed.
  void busy_poll(const Event& ended);
  void pause() { paused_ = true; }
  /// Releases a failed job's memory at once, by letting its slices run to their end on spare
  /// buffers. Slices that the target is to fetch can only be waited for.
  void abandon(const std::shared_ptr<Job>& job);
  void close();

 private:
  friend StallWatch;

  bool busy() const { return !requests_.empty(); }
  void schedule();
  void pump();
  bool has_room() const;
  Status send_requests();
  Status receive_answers();
  void complete_oldest();
  bool has_spliced_read_for(const Job& job) const;
  /// Asks the target to confirm the lease of a spliced read that has arrived. It is called on the
  /// urgent stream, so that the question does not wait behind a later job's bytes.
  void confirm_lease(Slice&& spliced);
  void fail(const Status& why);
  void shut();

  Loop& lane_;
  Watch socket_;
  StallWatch stalls_;
  const std::shared_ptr<Requester> urgent_stream_;
  const LinkSetup setup_;
  const std::shared_ptr<DirectCopier> copier_;
  Wakeup wakeup_;
  std::atomic<bool> paused_ = false;
  /// The number of coming waits that will not poll, because polling did not pay the last time.
  std::atomic<int> waits_to_skip_ = 0;

  /// The unanswered requests, oldest first. The first `sent_` of them have been sent in full.
  std::pmr::deque<SliceRequest> requests_{recycler()};
  size_t sent_ = 0;
  InFlightSlices in_flight_;
  bool shut_ = false;
};

}  // namespace towline::sockets
