#include <towline/common/error.hpp>
#include <towline/common/wait.hpp>
#include <towline/transport/target/notice_queue.hpp>

namespace towline {
namespace {

constexpr uint64_t kMaxBytes = 64 * kMiB;

uint64_t footprint(const std::string& notice) { return sizeof(std::string) + notice.size(); }

}  // namespace

void NoticeQueue::put(std::string notice) {
  const std::scoped_lock lock(mutex_);
  if (bytes_ + footprint(notice) > kMaxBytes) {
    throw ResourceError("the data landed, but the notice did not: ", notices_.size(),
                        " notices are unread there (the peer must call next_notice)");
  }
  bytes_ += footprint(notices_.emplace_back(std::move(notice)));
  changed_.notify_all();
}

std::string NoticeQueue::take(std::optional<Duration> timeout) {
  std::unique_lock lock(mutex_);
  if (!wait_interruptibly(changed_, lock, timeout, [&] { return closed_ || !notices_.empty(); })) {
    throw TimeoutError("no notice came within ", format_duration(timeout.value_or(Duration{})));
  }
  if (notices_.empty()) throw CancelledError("the agent is closed");
  std::string notice = std::move(notices_.front());
  notices_.pop_front();
  bytes_ -= footprint(notice);
  return notice;
}

void NoticeQueue::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

}  // namespace towline
