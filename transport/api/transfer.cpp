#include <mutex>

#include <towline/transport/transfer.hpp>

namespace towline {
namespace {

/// Counts down the parts of `Transfer::all`, and ends its event after the last. Any thread may
/// report to it.
class Countdown {
 public:
  Countdown(Event ended, size_t parts, std::string context)
      : ended_(std::move(ended)), context_(std::move(context)), unqueued_(parts), running_(parts) {}

  void on_queued(const Status& outcome, const Marks& marks) {
    std::unique_lock lock(mutex_);
    // After a failure no stream goes ahead. It waits for the end, and gets the error.
    if (!outcome.ok()) return;
    // If there is no memory for the marks, streams wait for the end too.
    static_cast<void>(attempt([&] {
      marks_.insert(marks_.end(), marks.begin(), marks.end());
      if (--unqueued_ > 0 || marks_.empty()) return;
      lock.unlock();
      ended_.set_queued(marks_);
    }));
  }

  void on_end(const Status& outcome) {
    std::unique_lock lock(mutex_);
    if (outcome_.ok()) outcome_ = outcome;
    if (--running_ > 0) return;
    lock.unlock();
    ended_.set(context_.empty() ? outcome_ : outcome_.within(context_));
  }

 private:
  const Event ended_;
  const std::string context_;
  std::mutex mutex_;
  size_t unqueued_;
  size_t running_;
  Marks marks_;
  Status outcome_;
};

}  // namespace

Transfer Transfer::all(std::vector<Transfer> parts, std::string context) try {
  struct JoinedWork final : Work {
    std::vector<Transfer> transfers;

    void request_stop() override {
      for (const Transfer& part : transfers) part.request_stop();
    }
  };

  const Event ended;
  if (parts.empty()) ended.set();
  const auto countdown = std::make_shared<Countdown>(ended, parts.size(), std::move(context));
  for (const Transfer& part : parts) {
    part.on_queued(std::bind_front(&Countdown::on_queued, countdown));
    part.on_end(std::bind_front(&Countdown::on_end, countdown));
  }
  const auto work = std::make_shared<JoinedWork>();
  work->transfers = std::move(parts);
  return {ended, work, work};
} catch (...) {
  // The caller gets no handle to wait with.
  for (const Transfer& part : parts) part.request_stop();
  for (const Transfer& part : parts) part.cancel();
  throw;
}

}  // namespace towline
