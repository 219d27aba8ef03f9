#include <utility>

#include <towline/engine/base/periodic_task.hpp>

namespace towline::pooling {

void wait_at_most(const Event& event, Duration timeout) {
  try {
    event.wait(timeout);
  } catch (const TimeoutError&) {
    return;
  }
}

void pause_until(Clock::time_point moment) {
  while (Clock::now() < moment) {
    pause_interruptibly(std::min<Duration>(moment - Clock::now(), std::chrono::milliseconds(20)));
  }
}

Status outcome_of(const Event& event) {
  try {
    event.wait();
  } catch (const Error&) {
    if (!event.done()) throw;
  }
  return event.outcome();
}

InterruptScope heed_closing(const std::atomic<bool>& closed) {
  return InterruptScope([&closed] {
    if (closed) pool_closed().check();
  });
}

InterruptScope give_up_after(Duration limit) {
  return InterruptScope([limit, deadline = Clock::now() + limit] {
    if (Clock::now() >= deadline) throw TimeoutError("no answer within ", format_duration(limit));
  });
}

Status attempt_unless_interrupted(const std::function<void()>& body) {
  Status outcome = attempt(body);
  if (outcome.code() == Code::kCancelled) heed_interrupts_now();
  return outcome;
}

PeriodicTask::PeriodicTask(const std::string& name, Duration pause, std::function<void()> task)
    : thread_(name) {
  thread_.post([this, pause, task = std::move(task)] { run(pause, task); });
}

void PeriodicTask::run(Duration pause, const std::function<void()>& task) {
  const InterruptScope stoppable = heed_closing(stopping_);
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const std::optional<Event> triggered = std::exchange(triggered_, std::nullopt);
    lock.unlock();
    const Status outcome = attempt(task);
    if (triggered) triggered->set(outcome);
    lock.lock();
    changed_.wait_for(lock, pause, [&] { return stopping_ || triggered_; });
  }
  const std::optional<Event> unserved = std::exchange(triggered_, std::nullopt);
  lock.unlock();
  if (unserved) unserved->set(pool_closed());
}

Event PeriodicTask::poke() {
  const std::scoped_lock lock(mutex_);
  if (stopping_) {
    const Event refused;
    refused.set(pool_closed());
    return refused.read_only();
  }
  if (!triggered_) triggered_.emplace();
  changed_.notify_one();
  return triggered_->read_only();
}

void PeriodicTask::stop() {
  if (thread_.inherited()) return;
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.stop();
}

}  // namespace towline::pooling
