#pragma once

#include <deque>
#include <functional>
#include <mutex>

namespace towline {

/// A queue of work that can wait, such as weight gradients. Any thread may use it.
///
/// Pieces of work run one at a time, in the order that they were put, on the thread of whichever
/// call runs them. If a piece throws, it is dropped, that call throws the error, and the other
/// pieces stay queued.
class WorkQueue {
 public:
  using Work = std::function<void()>;

  /// Throws InvalidArgumentError for a capacity of 0.
  explicit WorkQueue(size_t capacity, bool enabled = true);

  /// Queues `work`, and then runs the oldest pieces until at most `capacity` are left. While the
  /// queue is disabled, this runs all pieces.
  void put(Work work);
  /// Runs the oldest piece. Returns false if the queue is empty.
  bool run_next();
  /// Works as `run_next` does, but returns false instead of waiting while another thread is running
  /// a piece.
  bool try_run_next();
  /// Blocks until all pieces have run, including a piece that another thread had started.
  void drain();

  size_t size() const;
  bool empty() const { return size() == 0; }
  size_t capacity() const { return capacity_; }

  bool enabled() const;
  /// Enables or disables the queue. Pieces that are already queued stay queued.
  void set_enabled(bool enabled);

 private:
  /// Runs the oldest piece, if more than `kept` are queued.
  bool run_beyond(size_t kept);

  const size_t capacity_;
  /// This lock is held while a piece runs. It is recursive, because a piece may call the queue.
  std::recursive_mutex running_;
  mutable std::mutex mutex_;
  std::deque<Work> pieces_;
  bool enabled_;
};

}  // namespace towline
