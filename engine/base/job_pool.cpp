#include <towline/engine/base/job_pool.hpp>

namespace towline::pooling {

Event JobPool::run(std::function<void()> job) {
  const Event done;
  const std::scoped_lock lock(mutex_);
  if (stopping_) {
    done.set(node_stopping());
    return done.read_only();
  }
  if (!threads_) threads_.emplace(name_, count_);
  threads_->post([this, done, job = std::move(job)]() mutable {
    const InterruptScope stoppable = heed_closing(stopping_);
    const Status outcome = stopping_ ? node_stopping() : attempt(job);
    job = nullptr;  // What it holds is free by the time that anyone hears of its end.
    done.set(stopping_ && !outcome.ok() ? node_stopping() : outcome);
  });
  return done.read_only();
}

void JobPool::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  if (threads_) threads_->stop();
}

}  // namespace towline::pooling
