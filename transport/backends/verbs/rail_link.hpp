#pragma once

#include <towline/transport/backends/verbs/rail_table.hpp>
#include <towline/transport/event.hpp>

namespace towline::verbs {

/// The initiator's link over verbs. It learns the target's ports, dials the rails that its
/// `RailTable` wants, and dials them again at growing intervals when they fail. `Route` calls it
/// from any thread. It reacts to rails, ports and timers on the rails' loop.
///
/// When a rail dies, both of its ends are destroyed before its slices go back to the backlog. A
/// packet that is still on its way then cannot land after the bytes that were resent.
class RailLink final : public Link,
                       public RailObserver,
                       public PortObserver,
                       public std::enable_shared_from_this<RailLink> {
 public:
  RailLink(VerbsResources& resources, LinkSetup setup);

  /// Blocks until some rail works, or throws the reason why none does.
  void connect();

  std::string describe() const override;
  std::vector<RailStatus> rails() const override;
  bool registers_memory() const override { return true; }
  std::any import_keys(std::string_view keys, uint64_t size) override;
  void prepare(Batch& batch) override;
  void steer(Batch& batch, const Lease& lease) override;
  void wake(WakeScope scope) override;
  void close() override;

 private:
  using RailPhase = RailRecord::RailPhase;
  /// The calls that a step has decided on. They are made once the lock has been released.
  using Followups = std::vector<Task>;

  void rail_came_up(size_t index) override;
  void rail_is_slow(size_t index) override;
  void rail_failed(size_t index, const Status& why, bool carried) override;
  void ports_changed() override;

  /// Runs `step` and then `settle` on the rails' loop and under the lock, unless the link has
  /// closed by then. If either throws, the link fails.
  template <class Step>
  void update(Step step);
  /// Dials the rails that are due, moves the affinities to the rails that are up, and sets the
  /// timer.
  void settle();
  /// Asks the target for its ports, which may have changed since a rail failed.
  void ask_for_ports();
  void dial(size_t index);
  void retry_later(size_t index);
  /// Resends a dead rail's slices, once the target has destroyed its end. It needs no lock.
  void fenced(size_t index, Rail& rail, const Status& why);
  void wake_rails(WakeScope scope);

  VerbsResources& resources_;
  const LinkSetup setup_;
  /// `usable_` ends when a rail first works or all have failed. `all_tried_` ends when every rail
  /// has been tried once.
  const Event usable_;
  const Event all_tried_;
  // These two belong to the rails' loop.
  Timer timer_;
  Followups followups_;

  mutable std::mutex mutex_;
  RailTable table_;
  /// When the target last answered with its ports.
  Clock::time_point ports_known_at_;
  Clock::time_point ports_changed_at_;
  bool is_asking_ = false;
  bool has_connected_ = false;
  /// Why the last rail failed.
  Status last_failure_;
  /// True if `on_reach` has reported that no rail is left.
  bool unreachable_ = false;
  bool closed_ = false;
};

}  // namespace towline::verbs
