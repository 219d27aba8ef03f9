#pragma once

#include <algorithm>

#include <towline/common/units.hpp>

namespace towline::verbs {

/// How long to wait before a rail that is down is tried again.
class Backoff {
 public:
  /// A rail that has been up for longer than `probation` was sound, whatever it carried.
  explicit Backoff(Duration probation) : probation_(probation) {}

  bool has_worked() const { return has_worked_; }

  void came_up(Clock::time_point now) {
    has_worked_ = true;
    up_since_ = now;
  }

  /// One that keeps passing its probe and then dying with nothing `carried`, as with a wrong MTU,
  /// stalls slices each time that it rejoins, and so is kept out for ever longer.
  void died(Clock::time_point now, bool carried) {
    const bool sound = carried || now - up_since_ > probation_;
    penalty_ = sound ? Duration{} : std::min(4 * penalty_ + kFirst, kLongestUnproven);
    pause_ = {};
  }

  Duration next() {
    pause_ = std::clamp(2 * pause_, kFirst, has_worked_ ? kLongest : kLongestUnproven);
    return std::max(pause_, penalty_);
  }

 private:
  static constexpr Duration kFirst = std::chrono::milliseconds(250);
  static constexpr Duration kLongest = std::chrono::seconds(4);
  // For a port that has never reached this peer, and most likely is on another network.
  static constexpr Duration kLongestUnproven = std::chrono::seconds(60);

  Duration probation_;
  Clock::time_point up_since_;
  Duration pause_{};
  Duration penalty_{};
  bool has_worked_ = false;
};

}  // namespace towline::verbs
