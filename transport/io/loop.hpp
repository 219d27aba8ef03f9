#pragma once

#include <functional>
#include <memory>
#include <string>

#include <towline/common/descriptor.hpp>
#include <towline/common/units.hpp>
#include <towline/transport/io/task.hpp>

namespace boost::asio {
class io_context;
}

namespace towline {

/// An Asio event loop and its threads. The control thread, the workers and every backend thread are
/// loops, as are the threads of a Fetcher, a KV cache and a ShardedStore. Nearly all of the
/// transport posts tasks to them, from any thread. Only a one-thread loop's own tasks touch the
/// state that belongs to it, so that state needs no lock. This is why each socket and queue pair
/// belongs to one such loop.
class Loop {
 public:
  explicit Loop(const std::string& name, int threads = 1);
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  ~Loop() { stop(); }

  /// Queues `task` from any thread, even when the heap has run out. Once the loop has stopped, this
  /// drops the task and returns false.
  bool post(Task task);

  /// Runs a one-thread loop's `task` on the calling thread, which saves waking the loop's own. It
  /// returns false without running the task if the loop is running a task or is being stopped, or
  /// if this thread is already inside any loop's task.
  bool try_run(const Task& task);

  /// A task on the loop's own thread calls this to say that more work often follows at once. While
  /// such calls come in quick succession, the thread polls for a moment before it sleeps.
  void expect_more();

  /// Returns a function like `post`, whose tasks run in order and one at a time.
  std::function<bool(Task)> make_strand();

  /// Makes `stop` wait until the result has been dropped. Both call it and drop it from a task.
  std::shared_ptr<void> keep_running();

  /// Runs until nothing is posted or awaited, and then joins the threads. The loop's own threads
  /// must not call this.
  void stop();

  /// Returns true in a forked child, which has the loop's descriptors but not its threads.
  bool inherited() const;

  boost::asio::io_context& context();

 private:
  friend class Timer;
  friend class Watch;
  struct LoopState;
  class Strand;

  /// A forked child never destroys this, since that would unregister the parent's descriptors.
  std::shared_ptr<LoopState> state_;
};

/// A one-shot timer. Only its loop's tasks may use it.
class Timer {
 public:
  explicit Timer(Loop& loop);
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;

  /// Runs `task` after `delay`, in place of any earlier task. One that was already due may still
  /// run.
  void start(Duration delay, Task task);
  void cancel();

 private:
  struct TimerState;

  std::shared_ptr<TimerState> state_;
};

/// Owns a non-blocking descriptor, and waits for it to be ready. Only its loop's tasks may use it.
class Watch {
 public:
  Watch(Loop& loop, Descriptor descriptor);

  int descriptor() const;
  bool is_open() const;

  /// Each runs `task` once, unless `close` comes first. A second call while one is pending is
  /// ignored.
  void when_readable(Task task);
  void when_writable(Task task);

  /// Closes the descriptor. A socket is shut down first, so that its peer sees the end even if a
  /// forked child shares it.
  void close();

 private:
  struct WatchState;

  std::shared_ptr<WatchState> state_;
};

}  // namespace towline
