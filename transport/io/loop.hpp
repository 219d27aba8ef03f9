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

/// An Asio event loop and its threads. State that belongs to a one-thread loop is only touched by
/// its tasks, and needs no lock, which is why sockets and queue pairs each belong to one.
class Loop {
 public:
  explicit Loop(const std::string& name, int threads = 1);
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  ~Loop() { stop(); }

  /// From any thread. False, and the task is dropped, once the loop has stopped. It works even
  /// when the heap has run out.
  bool post(Task task);

  /// Runs `task` on this thread in place of a one-thread loop's own, which spares waking that.
  /// False, and the task is not run, while the loop is in a task or this thread is in any loop's;
  /// and once it is being stopped.
  bool try_run(const Task& task);

  /// From a task on the loop's own thread: its like often comes again at once. While that is so,
  /// the thread polls for a moment before it sleeps.
  void expect_more();

  /// A `post` whose tasks run in order, one at a time.
  std::function<bool(Task)> make_strand();

  /// From a task: `stop` waits until a task has dropped the result.
  std::shared_ptr<void> keep_running();

  /// Runs until nothing is posted or awaited, then joins. Not from one of the loop's threads.
  void stop();

  /// Whether this process is a forked child, which has the loop's descriptors but not its threads.
  bool inherited() const;

  boost::asio::io_context& context();

 private:
  friend class Timer;
  friend class Watch;
  struct LoopState;
  class Strand;

  /// A forked child that destroyed it would unhook the parent's descriptors.
  std::shared_ptr<LoopState> state_;
};

/// A one-shot timer. It belongs to its loop.
class Timer {
 public:
  explicit Timer(Loop& loop);
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;

  /// Replaces any earlier task. One that was already due may still run.
  void start(Duration delay, Task task);
  void cancel();

 private:
  struct TimerState;

  std::shared_ptr<TimerState> state_;
};

/// A non-blocking descriptor, and waits for its readiness. It belongs to its loop.
class Watch {
 public:
  Watch(Loop& loop, Descriptor descriptor);

  int descriptor() const;
  bool is_open() const;

  /// Each runs `task` once, unless `close` comes first. A second call while one is pending is
  /// ignored.
  void when_readable(Task task);
  void when_writable(Task task);

  /// A socket is shut down first, so that its peer sees the end even if a forked child shares it.
  void close();

 private:
  struct WatchState;

  std::shared_ptr<WatchState> state_;
};

}  // namespace towline
