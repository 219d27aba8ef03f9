#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>

#include <towline/common/process.hpp>
#include <towline/transport/io/task_thread.hpp>
#include <towline/transport/io/thread_pool.hpp>

namespace towline {

struct ThreadPool::ThreadPoolState {
  const std::string thread_name;
  const size_t max_threads;
  const ProcessMark process = {};
  std::mutex mutex = {};
  std::condition_variable changed = {};
  std::pmr::deque<Task> queued{reserve()};
  /// The number of tasks that are queued or running.
  size_t unfinished = 0;
  std::list<std::thread> threads = {};
  /// The thread that ended last. The next thread to end joins it, or else `stop` does.
  std::thread last_ended = {};
  bool stopped = false;

  /// The caller holds `mutex`, so the new thread finds its own entry complete.
  void add_thread() {
    std::list<std::thread> added(1);
    added.front() = start_task_thread(thread_name, [this, self = added.begin()] { run(self); });
    threads.splice(threads.end(), added);
  }

  void run(std::list<std::thread>::iterator self) {
    const TaskScope in_task;
    const auto has_work = [this] { return stopped || !queued.empty(); };
    std::unique_lock lock(mutex);
    while (changed.wait_for(lock, std::chrono::seconds(1), has_work) && !queued.empty()) {
      Task task = std::move(queued.front());
      queued.pop_front();
      lock.unlock();
      log_task_failure(attempt(task));
      task = {};  // Whatever the task holds is released outside the lock.
      lock.lock();
      --unfinished;
    }
    std::thread earlier = std::exchange(last_ended, std::move(*self));
    threads.erase(self);
    changed.notify_all();
    lock.unlock();
    if (earlier.joinable()) earlier.join();
  }
};

ThreadPool::ThreadPool(std::string thread_name, size_t max_threads)
    : state_(make_process_bound<ThreadPoolState>(std::move(thread_name), max_threads)) {}

bool ThreadPool::post(Task task) {
  ThreadPoolState& pool = *state_;
  if (pool.process.inherited()) return false;
  const std::scoped_lock lock(pool.mutex);
  if (pool.stopped) return false;
  if (pool.threads.size() < std::min(pool.unfinished + 1, pool.max_threads)) {
    // If no thread can be started, the task waits for one of those that are running.
    const Status added = attempt([&] { pool.add_thread(); });
    if (pool.threads.empty()) added.check();
  }
  pool.queued.push_back(std::move(task));
  ++pool.unfinished;
  pool.changed.notify_one();
  return true;
}

void ThreadPool::stop() {
  ThreadPoolState& pool = *state_;
  if (pool.process.inherited()) return;
  std::unique_lock lock(pool.mutex);
  pool.stopped = true;
  pool.changed.notify_all();
  pool.changed.wait(lock, [&] { return pool.threads.empty(); });
  // A thread that has left the list never takes the lock again.
  if (pool.last_ended.joinable()) pool.last_ended.join();
}

}  // namespace towline
