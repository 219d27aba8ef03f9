#pragma once

#include <towline/engine/base/periodic_task.hpp>
#include <towline/transport/io/thread_pool.hpp>

namespace towline::pooling {

/// Threads for work that may wait long, for a disk or for other nodes. Such work would otherwise
/// take the agent's few workers, which the other nodes may be waiting for in turn. The threads
/// start with the first job. Any thread may use it, and one at a time may stop it.
class JobPool {
 public:
  JobPool(std::string thread_name, size_t max_threads)
      : threads_(std::move(thread_name), max_threads) {}
  ~JobPool() { stop(); }

  /// The event ends with the job's outcome. Jobs begin in order.
  Event run(std::function<void()> job);

  /// Makes the jobs' waits throw, fails those that have not begun, and joins the threads.
  void stop();

 private:
  std::atomic<bool> stopping_ = false;
  ThreadPool threads_;
};

}  // namespace towline::pooling
