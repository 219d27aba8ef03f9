#pragma once

#include <array>
#include <list>
#include <optional>

#include <towline/common/error.hpp>
#include <towline/storage/layout/copy_queue.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline {

/// A thread that queues copies on devices, and learns when devices reach marks. `stop` waits for
/// the pending marks. An agent's staging rings, a `Copier` and `Event` each post their device work
/// to one, from any thread.
///
/// It polls, more and more slowly, and only while a mark is pending. Blocking on one mark would
/// hide the others, and a host callback would stall its stream and never run after a device's
/// failure.
class DeviceLoop : public Loop {
 public:
  using OnEnd = std::function<void(const Status&)>;

  explicit DeviceLoop(const std::string& name) : Loop(name), timer_(*this) {}
  ~DeviceLoop() { stop(); }

  // Only the loop's own tasks may make the calls below. Unless a call throws, its `on_end` runs
  // later, on the loop.

  void when_reached(Marks marks, OnEnd on_end);

  /// Calls `CopyQueue::copy` on the stream for the copy's direction. It holds both memories, and
  /// releases them before `on_end`. Returns the marks of the copy's end, or nothing if only
  /// `on_end` can tell the outcome.
  std::optional<Marks> copy(const Plan& plan, const Memory& source, const Memory& destination,
                            const Marks& after, OnEnd on_end);

 private:
  struct PendingMarks {
    Marks marks;
    OnEnd on_end;
    /// The shortest pause between two polls that this work needs.
    Duration soonest_poll;
    std::array<Memory, 2> held = {};
    Status outcome = {};
  };

  PendingMarks& watch(PendingMarks pending);
  void poll_by(Clock::time_point latest);
  void poll();

  Timer timer_;
  Clock::time_point next_poll_ = Clock::time_point::max();
  Clock::time_point last_change_;
  std::list<PendingMarks> pending_;
  /// The queues for copies to devices, from them and between them. Each direction has copy engines
  /// of its own.
  std::array<CopyQueue, 3> queues_;
};

}  // namespace towline
