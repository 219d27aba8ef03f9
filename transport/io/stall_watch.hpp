#pragma once

#include <utility>

#include <towline/common/error.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline {

/// Detects a data path that has work and makes no progress, which heartbeats on the control channel
/// cannot do. It costs nothing while the path is idle. Each `Requester`, `Rail` and `UcxLink`
/// has one, and uses it only on its loop.
class StallWatch {
 public:
  StallWatch(Loop& loop, Duration timeout) : timer_(loop), timeout_(timeout) {}

  /// Arms the watch. Call it whenever the path has work. `path` owns this watch, and has `bool
  /// busy()` and `void fail(const Status&)`.
  template <class Path>
  void watch(const std::shared_ptr<Path>& path) {
    if (std::exchange(armed_, true)) return;
    const Task tick = [this, path] {
      if (reporting_) return;
      armed_ = false;
      if (!path->busy()) return;
      if (++idle_ticks_ <= kTicks) {
        watch(path);
        return;
      }
      path->fail(attempt([&] {
        throw ConnectionError("the peer was silent for ", format_duration(timeout_),
                              " on the data path (frozen, or cut off)");
      }));
    };
    const Status started = attempt([&] { timer_.start(timeout_ / kTicks, tick); });
    if (!started.ok()) path->fail(started);
  }

  /// Stops watching, and runs `report` a moment later. A target that hangs up says why on the
  /// control channel, and the delay lets that better message arrive first.
  void after_grace(const Task& report) {
    armed_ = reporting_ = true;
    if (!attempt([&] { timer_.start(std::chrono::milliseconds(100), report); }).ok()) report();
  }

  void progress() { idle_ticks_ = 0; }
  void cancel() { timer_.cancel(); }

 private:
  // The timeout is counted in ticks, so a process that was itself paused does not blame its peer.
  static constexpr int kTicks = 4;

  Timer timer_;
  Duration timeout_;
  bool armed_ = false;
  bool reporting_ = false;
  int idle_ticks_ = 0;
};

}  // namespace towline
