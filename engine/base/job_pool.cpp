#include <towline/engine/base/job_pool.hpp>

namespace towline::pooling {

Event JobPool::run(std::function<void()> job) {
  const Event done;
  const bool accepted = threads_.post([this, done, job = std::move(job)]() mutable {
    const InterruptScope stoppable = heed_closing(stopping_);
    const Status outcome = stopping_ ? node_stopping() : attempt(job);
    job = nullptr;  // The job's captures are released before anyone learns that it has ended.
    done.set(stopping_ && !outcome.ok() ? node_stopping() : outcome);
  });
  if (!accepted) done.set(node_stopping());
  return done.read_only();
}

void JobPool::stop() {
  stopping_ = true;
  threads_.stop();
}

}  // namespace towline::pooling
