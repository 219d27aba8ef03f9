#pragma once

#include <atomic>

#include <towline/transport/backends/socket/direct_copier.hpp>
#include <towline/transport/backends/socket/slice_request.hpp>
#include <towline/transport/event.hpp>
#include <towline/transport/io/stall_watch.hpp>
#include <towline/transport/io/wakeup.hpp>

namespace towline::sockets {

/// The initiator's end of one stream. Its state belongs to its lane; any thread may call it.
class Requester : public std::enable_shared_from_this<Requester> {
 public:
  /// `express` is the link's express stream, or null if this is that one.
  Requester(Loop& lane, Descriptor socket, std::shared_ptr<Requester> urgent_stream,
            LinkSetup setup, std::shared_ptr<DirectCopier> copier, Duration stall_timeout);

  void wake();
  /// Does so on this thread, if the lane is free.
  void wake_here();
  /// Polls for answers on this thread, until `ended` has or a moment has passed.
  void busy_poll(const Event& ended);
  void pause() { paused_ = true; }
  /// Lets go of a failed job's memory at once: its slices run to their end on spare buffers.
  /// Those that the owner is to fetch can only be waited for.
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
  /// On the express stream, where it waits behind no later job's bytes.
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
  /// How many waits are to sleep at once, since polling did not pay the last time.
  std::atomic<int> waits_to_skip_ = 0;

  /// Unanswered, oldest first, and how many of them have been sent whole.
  std::pmr::deque<SliceRequest> requests_{recycler()};
  size_t sent_ = 0;
  InFlightSlices in_flight_;
  bool shut_ = false;
};

}  // namespace towline::sockets
