#pragma once

#include <atomic>

#include <towline/transport/backends/verbs/backoff.hpp>
#include <towline/transport/backends/verbs/resources.hpp>
#include <towline/transport/backends/verbs/send_queue.hpp>
#include <towline/transport/event.hpp>
#include <towline/transport/io/wakeup.hpp>

namespace towline::verbs {

/// A link with a rail on each local port. A rail is two queue pairs, an express one and one for
/// bulk, to one port of the owner.
///
/// When a rail dies, both of its ends are destroyed, and only then do its slices go back to the
/// backlog: a packet still on its way cannot land after the bytes that were resent. The rail is
/// then tried again, at growing intervals. Its state belongs to the loop's thread; any thread may
/// call it.
class RailLink final : public Link,
                       private SendQueueOwner,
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
  /// x
  using RailPairs = std::array<std::unique_ptr<QueuePair>, 2>;

  struct Rail {
    Rail(Loop& loop, Duration probation) : backoff(probation), retry(loop) {}

    /// The express one first. Null while the rail is down.
    std::array<std::shared_ptr<SendQueue>, 2> queues;
    int probes_out = 0;
    /// Unfinished when it died, and waiting for the fence.
    std::pmr::vector<Slice> stranded{reserve()};
    bool tried = false;
    Backoff backoff;
    Timer retry;
  };

  Backlog& backlog() override { return *setup_.backlog; }
  Rails alive() const override { return alive_; }
  void probe_returned(size_t index) override;
  void queue_failed(size_t index, const Status& why) override;

  /// Runs `step` on the loop, unless the link has closed by then. If it throws, the link fails.
  void on_posting_loop(Task step);
  /// Runs `step` on the mender's thread. If it throws, that rail is given up.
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
  /// Ends when a rail first works, or all have failed; and when all have been tried.
  const Event usable_;
  const Event all_tried_;
  Wakeup wakeup_;

  std::deque<Rail> rails_;
  std::atomic<Rails> alive_ = 0;
  size_t turn_ = 0;
  size_t fences_out_ = 0;
  /// Whether the control layer has been told that no rail is left.
  bool unreachable_ = false;
  bool closed_ = false;
};

}  // namespace towline::verbs
