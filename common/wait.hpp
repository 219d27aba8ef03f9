#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>

#include <towline/common/units.hpp>

namespace towline {

/// While it lives, this thread's waits call `check` ten times a second. To end the call, that
/// throws CancelledError each time from then on, or an Interruption once. This is how an
/// interpreter delivers Ctrl-C. Scopes nest, and the outer check comes first.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<void()> check);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  friend void heed_interrupts_now();

  void check() const;

  const std::function<void()> check_;
  const InterruptScope* const outer_;
};

/// Waits for `ready`, subject to the thread's InterruptScope. False when `timeout` passes first.
bool wait_interruptibly(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                        std::optional<Duration> timeout, const std::function<bool()>& ready);

/// Heeds the thread's InterruptScope, for long work that never waits. It is cheap to call often.
void heed_interrupts();
/// The same, however lately that was done: for the last moment at which work can be given up.
void heed_interrupts_now();

/// Sleeps for a moment, and then heeds the thread's InterruptScope.
void pause_interruptibly(Duration length);

}  // namespace towline
