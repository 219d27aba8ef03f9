#include <towline/common/error.hpp>
#include <towline/engine/offload/work_queue.hpp>

namespace towline {

WorkQueue::WorkQueue(size_t capacity, bool enabled) : capacity_(capacity), enabled_(enabled) {
  if (capacity == 0) throw InvalidArgumentError("a queue's capacity must be at least 1");
}

void WorkQueue::put(Work work) {
  if (!work) throw InvalidArgumentError("there is no work to put");
  std::unique_lock lock(mutex_);
  pieces_.push_back(std::move(work));
  const size_t kept = enabled_ ? capacity_ : 0;
  if (pieces_.size() <= kept) return;
  lock.unlock();
  while (run_beyond(kept)) continue;
}

bool WorkQueue::run_next() { return run_beyond(0); }

bool WorkQueue::try_run_next() {
  const std::unique_lock running(running_, std::try_to_lock);
  return running && run_next();
}

void WorkQueue::drain() {
  while (run_next()) continue;
}

bool WorkQueue::run_beyond(size_t kept) {
  const std::scoped_lock running(running_);
  std::unique_lock lock(mutex_);
  if (pieces_.size() <= kept) return false;
  const Work work = std::move(pieces_.front());
  pieces_.pop_front();
  lock.unlock();
  work();
  return true;
}

size_t WorkQueue::size() const {
  const std::scoped_lock lock(mutex_);
  return pieces_.size();
}

bool WorkQueue::enabled() const {
  const std::scoped_lock lock(mutex_);
  return enabled_;
}

void WorkQueue::set_enabled(bool enabled) {
  const std::scoped_lock lock(mutex_);
  enabled_ = enabled;
}

}  // namespace towline
