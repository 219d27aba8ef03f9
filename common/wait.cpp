#include <thread>
#include <utility>

#include <towline/common/wait.hpp>

namespace towline {
namespace {

constexpr Duration kCheckPeriod = std::chrono::milliseconds(100);

thread_local InterruptScope::Check interrupt_check = nullptr;
thread_local Clock::time_point last_heeded;

}  // namespace

InterruptScope::InterruptScope(Check check) : outer_(std::exchange(interrupt_check, check)) {}

InterruptScope::~InterruptScope() { interrupt_check = outer_; }

bool wait_interruptibly(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                        std::optional<Duration> timeout, const std::function<bool()>& ready) {
  const Duration step = interrupt_check != nullptr ? kCheckPeriod : std::chrono::hours(1);
  const auto start = Clock::now();
  // Or a call that is made of many short waits could never be interrupted.
  if (interrupt_check != nullptr && !ready()) {
    lock.unlock();
    heed_interrupts();
    lock.lock();
  }
  while (true) {
    const Duration left = timeout ? *timeout - (Clock::now() - start) : Duration::max();
    if (changed.wait_for(lock, std::min(left, step), ready)) return true;
    if (left <= step) return false;
    if (interrupt_check != nullptr) {
      lock.unlock();
      interrupt_check();
      lock.lock();
    }
  }
}

void heed_interrupts() {
  if (interrupt_check == nullptr || Clock::now() - last_heeded < kCheckPeriod) return;
  last_heeded = Clock::now();
  interrupt_check();
}

void pause_interruptibly(Duration length) {
  std::this_thread::sleep_for(length);
  if (interrupt_check != nullptr) interrupt_check();
}

}  // namespace towline
