#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include <towline/common/units.hpp>

namespace towline {

/// The queue of notices that wait for an agent's program. Session adds to it on the control thread,
/// and `Agent::next_notice` takes from it on the user's thread. Any thread may use it.
class NoticeQueue {
 public:
  /// Adds a notice. Throws ResourceError if too many bytes of notices are waiting.
  void put(std::string notice);

  /// Blocks for the oldest notice. Throws TimeoutError, or CancelledError once the queue is closed
  /// and empty.
  std::string take(std::optional<Duration> timeout);

  void close();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::string> notices_;
  uint64_t bytes_ = 0;
  bool closed_ = false;
};

}  // namespace towline
