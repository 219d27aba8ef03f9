#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include <towline/common/wait.hpp>
#include <towline/transport/event.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline::pooling {

inline Status pool_closed() { return {Code::kCancelled, "the pool was closed"}; }
inline Status node_stopping() { return {Code::kConnection, "the node is stopping"}; }

/// Waits for at most `timeout`, and throws if `event` fails.
void wait_at_most(const Event& event, Duration timeout);
/// Sleeps until `moment`, and heeds the thread's InterruptScope.
void pause_until(Clock::time_point moment);
/// Waits. The event's own failure is returned, and only an interruption is thrown.
Status outcome_of(const Event& event);

/// While it lives, this thread's waits also throw `pool_closed` once `closed` is true.
InterruptScope heed_closing(const std::atomic<bool>& closed);
/// While it lives, this thread's waits also throw TimeoutError once `limit` has passed.
InterruptScope give_up_after(Duration limit);
/// As `attempt`, but an interruption of this thread is thrown.
Status attempt_unless_interrupted(const std::function<void()>& body);

/// A chore that a thread of its own does at once, and again after each pause or poke.
/// Any thread may use it, and one at a time may stop it.
class PeriodicTask {
 public:
  /// What `chore` throws goes to those who poked, and otherwise waits for the next run to mend.
  PeriodicTask(const std::string& name, Duration pause, std::function<void()> task);
  ~PeriodicTask() { stop(); }

  /// Ends as the next run to begin does.
  Event poke();

  /// Makes the chore's waits throw, and joins the thread.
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
