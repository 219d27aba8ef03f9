#pragma once

#include <array>
#include <list>
#include <optional>

#include <towline/common/error.hpp>
#include <towline/storage/layout/copy_queue.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline {

/// A thread that queues copies on devices, and learns when marks are reached. `stop` waits for
/// those.
///
/// It polls, more and more slowly, and only while a mark is pending. Blocking on one mark would
/// hide the others, and a host callback would stall its stream and never run after a device's
/// failure.
class DeviceLoop : public Loop {
 public:
  using OnEnd = std::function<void(const Status&)>;

  explicit DeviceLoop(const std::string& name) : Loop(name), timer_(*this) {}
  ~DeviceLoop() { stop(); }

  // These are for the loop's own tasks. `on_end` runs later, on the loop, unless they throw.

  void when_reached(Marks marks, OnEnd on_end);

  /// `CopyQueue::copy`, on the stream for its direction. It holds the memory, and lets go of it
  /// before `on_end`. Returns the marks of its end, or nothing if only `on_end` can tell.
  std::optional<Marks> copy(const Plan& plan, const Memory& source, const Memory& destination,
                            const Marks& after, OnEnd on_end);

 private:
  struct PendingMarks {
    Marks marks;
    OnEnd on_end;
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
  /// To devices, from them, and between them. Each has engines of its own.
  std::array<CopyQueue, 3> queues_;
};

}  // namespace towline
