#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include <towline/common/units.hpp>

namespace towline {

/// The notices that wait for an agent's program. Any thread may use it.
class NoticeQueue {
 public:
  /// Throws ResourceError when too many are waiting.
  void put(std::string notice);

  /// Throws TimeoutError; or CancelledError once closed and empty.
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
