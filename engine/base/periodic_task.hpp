#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include <towline/common/wait.hpp>
#include <towline/transport/event.hpp>
#include <towline/transport/io/loop.hpp>

// This file has `PeriodicTask`, and the helpers with which the pool's clients and nodes make their
// blocking waits interruptible. Each helper acts on the thread that calls it.

namespace towline::pooling {

inline Status pool_closed() { return {Code::kCancelled, "the pool was closed"}; }
inline Status node_stopping() { return {Code::kConnection, "the node is stopping"}; }

/// Waits for at most `timeout`, and throws if `event` fails.
void wait_at_most(const Event& event, Duration timeout);
/// Sleeps until `moment`, and heeds the thread's InterruptScope.
void pause_until(Clock::time_point moment);
/// Waits for `event`, and returns its outcome. Throws only if the wait is interrupted.
Status outcome_of(const Event& event);

/// Returns a scope in which this thread's waits also throw `pool_closed` once `closed` is true.
InterruptScope heed_closing(const std::atomic<bool>& closed);
/// Returns a scope in which this thread's waits also throw TimeoutError once `limit` has passed.
InterruptScope give_up_after(Duration limit);
/// Runs `body`, and returns its failure as `attempt` does. An interruption of this thread is
/// thrown.
Status attempt_unless_interrupted(const std::function<void()>& body);

/// Runs a task on a thread of its own: at once, and then again after each pause or `poke`.
/// `LeaseKeeper` and a node's `ShareReconciler`, `ShareMaintainer` and `Repairer` run on these. Any
/// thread may poke it, and one thread at a time may stop it.
class PeriodicTask {
 public:
  /// An error from `task` goes to the events of those who poked, and is otherwise dropped, since
  /// the next run tries again.
  PeriodicTask(const std::string& name, Duration pause, std::function<void()> task);
  ~PeriodicTask() { stop(); }

  /// Asks for a run now. The event ends with the outcome of the first run that begins after this
  /// call.
  Event poke();

  /// Makes the task's waits throw, and joins the thread.
  void stop();

 private:
  void run(Duration pause, const std::function<void()>& task);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Event> triggered_;
  std::atomic<bool> stopping_ = false;
  Loop thread_;
};

}  // namespace towline::pooling
