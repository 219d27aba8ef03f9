#pragma once

#include <deque>
#include <functional>
#include <mutex>

namespace towline {

/// Work that can wait, such as weight gradients. Any thread may use it.
///
/// Pieces run in the order that they were put, one at a time, on the thread of whichever call runs
/// them. One that throws is gone, its error leaves that call, and the rest stay queued.
class WorkQueue {
 public:
  using Work = std::function<void()>;

  /// Throws InvalidArgumentError for a capacity of 0.
  explicit WorkQueue(size_t capacity, bool enabled = true);

  /// Queues `work`, then runs the oldest while there are more than `capacity`. While the queue is
  /// disabled, that runs them all.
  void put(Work work);
  /// False if there was none.
  bool run_next();
  /// The same, but also false while another thread is running a piece, where that would wait.
  bool try_run_next();
  /// Returns once all have run, even one that another thread had started.
  void drain();

  size_t size() const;
  bool empty() const { return size() == 0; }
  size_t capacity() const { return capacity_; }

  bool enabled() const;
  /// Leaves what is queued as it is.
  void set_enabled(bool enabled);

 private:
  /// Runs the oldest, if more than `kept` are queued.
  bool run_beyond(size_t kept);

  const size_t capacity_;
  /// Held while a piece runs, which may itself call in.
  std::recursive_mutex running_;
  mutable std::mutex mutex_;
  std::deque<Work> pieces_;
  bool enabled_;
};

}  // namespace towline
