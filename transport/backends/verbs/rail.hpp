#pragma once

#include <towline/transport/backend/rail_choice.hpp>
#include <towline/transport/backends/verbs/resources.hpp>
#include <towline/transport/backends/verbs/send_queue.hpp>
#include <towline/transport/io/stall_watch.hpp>
#include <towline/transport/io/wakeup.hpp>

namespace towline::verbs {

/// Hears what becomes of a link's rails, on their posting threads. The calls must not block.
class RailObserver {
 public:
  virtual ~RailObserver() = default;
  virtual void rail_came_up(size_t index) = 0;
  /// The rail has had work for a while and has completed none.
  virtual void rail_is_slow(size_t index) = 0;
  /// The rail has destroyed its queue pairs. `carried` is true if it had landed a slice of more
  /// than one packet, which a probe does not test.
  virtual void rail_failed(size_t index, const Status& why, bool carried) = 0;
};

/// The data path between one local port and one of the target's: a queue pair for urgent slices,
/// and some for bulk. A rail lasts as long as its link, and gets new queue pairs each time that it
/// is dialed. `RailLink` calls it from any thread, and its state belongs to the port's posting
/// thread.
class Rail : public std::enable_shared_from_this<Rail> {
 public:
  Rail(VerbsResources& resources, std::shared_ptr<Backlog> backlog,
       std::weak_ptr<RailObserver> observer, size_t index, PortPair ports);

  PortPair ports() const { return ports_; }
  /// Returns the bytes that the rail has landed.
  uint64_t bytes() const { return bytes_.load(std::memory_order_relaxed); }

  /// Probes these connected queue pairs. The rail then either comes up or fails.
  void attach(QueuePairs pairs, std::shared_ptr<const PortState> port);
  /// Has the rail look for slices.
  void wake() { wakeup_.request<&Rail::pump>(port_.loop, *this); }
  /// Fails the rail if its local port is down, or has another address than it was dialed with.
  void check_port();
  /// Returns a failed rail's slices to the backlog, and then runs `then`. The target must have
  /// fenced the rail, so that no late packet can land after the bytes that are sent again.
  void put_back(const Status& why, Task then);
  /// Destroys the queue pairs for good, and drops the slices.
  void close();

 private:
  friend SendQueue;
  friend StallWatch;

  /// The counts that are yet to be added to the agent's, which all the posting threads share.
  struct UnreportedCounts {
    uint64_t work_requests = 0;
    uint64_t doorbells = 0;
    uint64_t completions = 0;
  };

  template <class Step>
  void on_posting_thread(Step step);
  void pump();
  bool busy() const;
  void watch_for_slowness();
  void note_progress();
  void probe_returned();
  void land(Slice slice);
  void report_counts();
  /// Fails with a message that names the local port.
  void fail_rdma(Code code, std::string_view cause);
  void fail(const Status& why);
  /// Destroys the queue pairs, and keeps their slices in `stranded_`.
  void shut();

  VerbsResources& resources_;
  PostingPort& port_;
  const std::shared_ptr<Backlog> backlog_;
  const std::weak_ptr<RailObserver> observer_;
  const size_t index_;
  const PortPair ports_;
  Wakeup wakeup_;
  std::atomic<uint64_t> bytes_ = 0;

  /// The urgent queue comes first. There are none while the rail is down.
  std::vector<std::shared_ptr<SendQueue>> queues_;
  std::shared_ptr<const PortState> dialed_from_;
  size_t probes_out_ = 0;
  /// The bulk queue that takes the next slice.
  size_t turn_ = 0;
  bool has_carried_ = false;
  bool closed_ = false;
  /// The slices that were unfinished when the rail failed.
  std::pmr::vector<Slice> stranded_{reserve()};
  UnreportedCounts unreported_;
  StallWatch stalls_;
  Timer slowness_timer_;
  bool is_timing_ = false;
  int quiet_ticks_ = 0;
};

}  // namespace towline::verbs
