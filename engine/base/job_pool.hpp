#pragma once

#include <towline/engine/base/periodic_task.hpp>

namespace towline::pooling {

/// Threads for work that may wait long, for a disk or for other nodes. Such work would otherwise
/// take the agent's few workers, which the other nodes may be waiting for in turn. The threads
/// start with the first job. Any thread may use it, and one at a time may stop it.
class JobPool {
 public:
  JobPool(std::string name, int threads) : name_(std::move(name)), count_(threads) {}
  ~JobPool() { stop(); }

  /// The event ends with the job's outcome. Jobs begin in order.
  Event run(std::function<void()> job);

  /// Makes the jobs' waits throw, fails those that have not begun, and joins the threads.
  void stop();

 private:
  const std::string name_;
  const int count_;
  std::mutex mutex_;
  std::atomic<bool> stopping_ = false;
  std::optional<Loop> threads_;
};

}  // namespace towline::pooling
