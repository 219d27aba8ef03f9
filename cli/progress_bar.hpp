#pragma once

#include <memory>
#include <string>
#include <thread>

#include <towline/common/progress.hpp>
#include <towline/common/units.hpp>

namespace towline::cli {

/// Shows a step's progress on standard error while it lives, if that is a terminal. `push`, `pull`
/// and `serve` make one on the main thread, and it redraws on a thread of its own. Meanwhile it
/// replaces the log sink, so that log lines do not mix with the bar.
class ProgressBar {
 public:
  explicit ProgressBar(std::string step);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  /// Returns the counters that the step must update, or null if no bar is shown.
  const std::shared_ptr<Progress>& progress() const { return progress_; }

 private:
  void draw(char end) const;

  const std::string step_;
  const Clock::time_point began_ = Clock::now();
  std::shared_ptr<Progress> progress_;
  std::jthread ticker_;
};

}  // namespace towline::cli
