#pragma once

#include <algorithm>
#include <thread>

#include <towline/transport/io/wakeup.hpp>

namespace towline::libfabric {

/// Paces the polling of endpoints, since EFA has nothing that a thread can sleep on. Polls follow
/// each other at once just after something has happened, and then ever more slowly. `FabricLink`
/// and `FabricResponder` each have one, and use it only on the backend's loop.
class PollTimer {
 public:
  /// Polls follow each other at once for this long.
  static constexpr Duration kEagerTime = std::chrono::microseconds(200);
  static constexpr Duration kLongestPause = std::chrono::milliseconds(1);

  explicit PollTimer(Loop& loop) : loop_(loop), timer_(loop) {}

  void note_activity() { active_at_ = Clock::now(); }
  Duration quiet_time() const { return Clock::now() - active_at_; }

  /// Has the loop call `kMethod` on `owner` once more. This object must be a member of `owner`.
  template <auto kMethod, class Owner>
  void poll_again(Owner& owner) {
    if (const Duration quiet = quiet_time(); quiet > kEagerTime) {
      timer_.start(std::min(quiet / 4, kLongestPause),
                   [kept = owner.shared_from_this()] { (*kept.*kMethod)(); });
      return;
    }
    // Over sockets, the thread that this one waits for may need the same core.
    std::this_thread::yield();
    wakeup_.request<kMethod>(loop_, owner);
  }

  void cancel() { timer_.cancel(); }

 private:
  Loop& loop_;
  Timer timer_;
  Wakeup wakeup_;
  Clock::time_point active_at_;
};

}  // namespace towline::libfabric
