#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>

#include <towline/common/units.hpp>

namespace towline {

/// While a scope lives, its thread's waits call `check` ten times a second. To end the waiting
/// call, `check` either throws CancelledError every time from then on, or throws an Interruption
/// once. This is how an interpreter delivers Ctrl-C. Scopes nest, and the outer check comes first.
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

/// Waits for `ready`, subject to the thread's InterruptScope. Returns false if `timeout` passes
/// first.
bool wait_interruptibly(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                        std::optional<Duration> timeout, const std::function<bool()>& ready);

/// Runs the checks of the thread's InterruptScope, at most ten times a second. Long work that never
/// waits calls this, and it is cheap to call often.
void heed_interrupts();
/// Runs those checks however recently they last ran. Call it at the last moment at which work can
/// be given up.
void heed_interrupts_now();

/// Sleeps for all of `length`, which should be short, and then checks the thread's InterruptScope.
void pause_interruptibly(Duration length);

}  // namespace towline
