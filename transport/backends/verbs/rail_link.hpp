#pragma once

#include <atomic>

#include <towline/transport/backends/verbs/backoff.hpp>
#include <towline/transport/backends/verbs/resources.hpp>
#include <towline/transport/backends/verbs/send_queue.hpp>
#include <towline/transport/event.hpp>
#include <towline/transport/io/wakeup.hpp>

namespace towline::verbs {

/// The initiator's link over verbs, with a rail on each local port. A rail is two queue pairs to
/// one port of the target, one for urgent slices and one for bulk. `Route` calls the link from any
/// thread, and its state belongs to the posting loop.
///
/// When a rail dies, both of its ends are destroyed before its slices go back to the backlog. A
/// packet that is still on its way then cannot land after the bytes that were resent. The rail is
/// dialed again at growing intervals.
class RailLink final : public Link,

                       public std::enable_shared_from_this<RailLink> {
 public:
  RailLink(VerbsResources& resources, LinkSetup setup);

  /// Blocks until some rail works, or throws the reason why none does.
  void connect();

  std::string describe() const override;
  bool registers_memory() const override { return true; }
  std::any import_keys(std::string_view keys, uint64_t size) override;
  void prepare(Batch& batch) override;
  void wake(WakeScope scope) override;
  void close() override;

 private:
  friend SendQueue;

  /// A rail's queue pairs: the urgent one, and then the bulk one.
  using RailPairs = std::array<std::unique_ptr<QueuePair>, 2>;

  struct Rail {
    Rail(Loop& loop, Duration probation) : backoff(probation), retry(loop) {}

    /// The urgent queue, and then the bulk one. Both are null while the rail is down.
    std::array<std::shared_ptr<SendQueue>, 2> queues;
    int probes_out = 0;
    /// The slices that were unfinished when the rail died. They wait here for the target's fence.
    std::pmr::vector<Slice> stranded{reserve()};
    bool tried = false;
    Backoff backoff;
    Timer retry;
  };

  // A `SendQueue` calls these four on the posting loop.
  Backlog& backlog() { return *setup_.backlog; }
  /// A queue takes slices only while its rail is among these.
  Rails alive() const { return alive_; }
  void probe_returned(size_t index);
  /// Shuts both queues of the rail.
  void queue_failed(size_t index, const Status& why);

  /// Runs `step` on the posting loop, unless the link has closed by then. If `step` throws, the
  /// link fails.
  void on_posting_loop(Task step);
  /// Runs `step` on the setup loop. If `step` throws, that rail is dialed again later.
  void on_setup_loop(size_t index, Task step);
  void dial(size_t index);
  void attach(size_t index, RailPairs pairs, size_t target_port);
  void fenced(size_t index, const Status& why);
  void retry_later(size_t index, const Status& why);
  void record_attempt(size_t index, const Status& outcome);
  void pump();
  void shut(Rail& rail);

  VerbsResources& resources_;
  const LinkSetup setup_;
  /// `usable_` ends when a rail first works or all have failed. `all_tried_` ends when every rail
  /// has been tried once.
  const Event usable_;
  const Event all_tried_;
  Wakeup wakeup_;

  std::deque<Rail> rails_;
  std::atomic<Rails> alive_ = 0;
  size_t turn_ = 0;
  size_t fences_out_ = 0;
  /// True if `on_reach` has reported that no rail is left.
  bool unreachable_ = false;
  bool closed_ = false;
};

}  // namespace towline::verbs
