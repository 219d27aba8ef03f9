#include <thread>
#include <utility>

#include <towline/common/wait.hpp>

namespace towline {
namespace {

thread_local InterruptScope::Check interrupt_check = nullptr;

}  // namespace

InterruptScope::InterruptScope(Check check) : outer_(std::exchange(interrupt_check, check)) {}

InterruptScope::~InterruptScope() { interrupt_check = outer_; }

bool wait_interruptibly(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                        std::optional<Duration> timeout, const std::function<bool()>& ready) {
  const Duration step = std::chrono::milliseconds(interrupt_check != nullptr ? 100 : 3'600'000);
  const auto start = Clock::now();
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

void pause_interruptibly(Duration length) {
  std::this_thread::sleep_for(length);
  if (interrupt_check != nullptr) interrupt_check();
}

}  // namespace towline
