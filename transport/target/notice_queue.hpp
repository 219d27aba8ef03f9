#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include <towline/common/error.hpp>
#include <towline/common/wait.hpp>

namespace towline {

/// The queue of notices that wait for an agent's program. Session adds to it on the control thread,
/// and `Agent::next_notice` takes from it on the user's thread. Any thread may use it.
class NoticeQueue {
 public:
  /// Adds a notice. Throws ResourceError if too many bytes of notices are waiting.
  void put(std::string notice) {
    const std::scoped_lock lock(mutex_);
    if (bytes_ + cost_of(notice) > kMaxBytes) {
      throw ResourceError("the data landed, but the notice did not: ", notices_.size(),
                          " notices are unread there (the peer must call next_notice)");
    }
    bytes_ += cost_of(notices_.emplace_back(std::move(notice)));
    changed_.notify_all();
  }

  /// Blocks for the oldest notice. Throws TimeoutError, or CancelledError once the queue is closed
  /// and empty.
  std::string take(std::optional<Duration> timeout) {
    std::unique_lock lock(mutex_);
    const auto can_return = [&] { return closed_ || !notices_.empty(); };
    if (!wait_interruptibly(changed_, lock, timeout, can_return)) {
      throw TimeoutError("no notice came within ", format_duration(timeout.value_or(Duration{})));
    }
    if (notices_.empty()) throw CancelledError("the agent is closed");
    std::string notice = std::move(notices_.front());
    notices_.pop_front();
    bytes_ -= cost_of(notice);
    return notice;
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

 private:
  static constexpr uint64_t kMaxBytes = 64 * kMiB;

  static uint64_t cost_of(const std::string& notice) { return sizeof(std::string) + notice.size(); }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::string> notices_;
  uint64_t bytes_ = 0;
  bool closed_ = false;
};

}  // namespace towline
