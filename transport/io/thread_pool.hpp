#pragma once

#include <string>

#include <towline/transport/io/task.hpp>

namespace towline {

/// The bound on a pool of dialers. A dial to a dead node holds its thread for the whole
/// `connect_timeout`, and delays another dial only when this many are under way.
inline constexpr size_t kMaxDialers = 256;

/// Threads for tasks that block. A task gets a thread of its own at once, unless `max_threads` are
/// busy, and a thread ends after a second with nothing to do.
///
/// `Runtime` and `PeerCache` dial on one, and `JobPool` runs its jobs on one. Any thread may post.
/// In a forked child, which has none of the threads, `post` fails and `stop` does nothing.
class ThreadPool {
 public:
  ThreadPool(std::string thread_name, size_t max_threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() { stop(); }

  /// Queues `task` without waiting. Tasks begin in order. Once `stop` has been called, this drops
  /// the task and returns false. Throws ResourceError if no thread is running and none can start.
  bool post(Task task);

  /// Runs every task that was accepted, and joins the threads. A task must not call this.
  void stop();

 private:
  struct ThreadPoolState;

  const std::shared_ptr<ThreadPoolState> state_;
};

}  // namespace towline
