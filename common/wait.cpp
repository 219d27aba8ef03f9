#include <memory>
#include <thread>
#include <utility>

#include <towline/common/wait.hpp>

namespace towline {
namespace {

constexpr Duration kCheckPeriod = std::chrono::milliseconds(100);

thread_local const InterruptScope* innermost = nullptr;
thread_local Clock::time_point last_check;

}  // namespace

InterruptScope::InterruptScope(std::function<void()> check)
    : check_(std::move(check)), outer_(std::exchange(innermost, this)) {}

InterruptScope::~InterruptScope() { innermost = outer_; }

void InterruptScope::check() const {
  if (outer_ != nullptr) outer_->check();
  check_();
}

bool wait_interruptibly(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                        std::optional<Duration> timeout, const std::function<bool()>& ready) {
  const Duration step = innermost != nullptr ? kCheckPeriod : std::chrono::hours(1);
  const auto start = Clock::now();
  // The scope is also checked before waiting. Without this, a call that is made of many short waits
  // could never be interrupted.
  if (innermost != nullptr && !ready()) {
    lock.unlock();
    heed_interrupts();
    lock.lock();
  }
  while (true) {
    const Duration left = timeout ? *timeout - (Clock::now() - start) : Duration::max();
    if (changed.wait_for(lock, std::min(left, step), ready)) return true;
    if (left <= step) return false;
    if (innermost != nullptr) {
      lock.unlock();
      heed_interrupts_now();
      lock.lock();
    }
  }
}

void heed_interrupts() {
  if (innermost == nullptr || Clock::now() - last_check < kCheckPeriod) return;
  last_check = Clock::now();
  heed_interrupts_now();
}

void heed_interrupts_now() {
  // The scopes are hidden during the check, because it may run a signal handler whose own waits are
  // no part of the interrupted call.
  const auto restore = [](const InterruptScope* scope) { innermost = scope; };
  const std::unique_ptr<const InterruptScope, decltype(restore)> hidden(
      std::exchange(innermost, nullptr), restore);
  if (hidden) hidden->check();
}

void pause_interruptibly(Duration length) {
  std::this_thread::sleep_for(length);
  heed_interrupts_now();
}

}  // namespace towline
