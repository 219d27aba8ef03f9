#pragma once

#include <towline/engine/base/periodic_task.hpp>
#include <towline/transport/io/thread_pool.hpp>

namespace towline::pooling {

/// Runs jobs that may wait long, for a disk or for other nodes, on threads of their own. Such jobs
/// would otherwise take the agent's few workers, which the other nodes may be waiting for in turn.
///
/// NodeServer and Fetcher use it. Threads start as jobs need them. Any thread may add a job, and
/// one thread at a time may call `stop`.
class JobPool {
 public:
  JobPool(std::string thread_name, size_t max_threads)
      : threads_(std::move(thread_name), max_threads) {}
  ~JobPool() { stop(); }

  /// Queues a job, and returns an event that ends with its outcome. Jobs begin in order.
  Event run(std::function<void()> job);

  /// Makes the jobs' waits throw, fails those that have not begun, and joins the threads.
  void stop();

 private:
  std::atomic<bool> stopping_ = false;
  ThreadPool threads_;
};

}  // namespace towline::pooling
