#pragma once

#include <algorithm>

#include <towline/common/units.hpp>

namespace towline::verbs {

/// Decides how long to wait before a rail that is down is dialed again. `RailLink` keeps one for
/// each rail, and uses it under its lock.
class Backoff {
 public:
  /// A rail that stays up for longer than `probation` counts as sound, even if it carried nothing.
  explicit Backoff(Duration probation) : probation_(probation) {}

  bool has_worked() const { return has_worked_; }

  void came_up(Clock::time_point now) {
    has_worked_ = true;
    up_since_ = now;
  }

  /// Records a rail's death. A rail can keep passing its probe and then die with nothing `carried`,
  /// as with a wrong MTU. It stalls slices each time that it rejoins, so it is kept out for longer
  /// each time.
  void died(Clock::time_point now, bool carried) {
    const bool sound = carried || now - up_since_ > probation_;
    penalty_ = sound ? Duration{} : std::min(4 * penalty_ + kFirst, kLongestUnproven);
    pause_ = {};
  }

  /// Returns the pause before the next attempt. It doubles with each call, up to a limit.
  Duration next() {
    pause_ = std::clamp(2 * pause_, kFirst, has_worked_ ? kLongest : kLongestUnproven);
    return std::max(pause_, penalty_);
  }

 private:
  static constexpr Duration kFirst = std::chrono::milliseconds(250);
  static constexpr Duration kLongest = std::chrono::seconds(4);
  // This limit is for a port that has never reached the peer, and is most likely on another
  // network.
  static constexpr Duration kLongestUnproven = std::chrono::seconds(60);

  Duration probation_;
  Clock::time_point up_since_;
  Duration pause_{};
  Duration penalty_{};
  bool has_worked_ = false;
};

}  // namespace towline::verbs
