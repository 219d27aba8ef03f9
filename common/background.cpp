#include <deque>
#include <mutex>
#include <thread>

#include <towline/common/background.hpp>
#include <towline/common/error.hpp>
#include <towline/common/process.hpp>

namespace towline {
namespace {

thread_local bool slow_frees_forbidden = false;

struct BackgroundQueue {
  ProcessMark process;
  std::mutex mutex;
  /// The task at the front is the one that is running.
  std::deque<std::function<void()>> tasks;

  void run() {
    std::unique_lock lock(mutex);
    for (; !tasks.empty(); tasks.pop_front()) {
      std::function<void()> task = std::move(tasks.front());
      lock.unlock();
      task();
      task = nullptr;
      lock.lock();
    }
  }
};

/// Returns this process's queue. It is never destroyed, because its thread may be at work while the
/// process exits. A forked child gets a new one.
BackgroundQueue& background_queue() {
  static std::atomic<BackgroundQueue*> current = new BackgroundQueue;
  BackgroundQueue* found = current;
  if (!found->process.inherited()) return *found;
  auto fresh = std::make_unique<BackgroundQueue>();
  return current.compare_exchange_strong(found, fresh.get()) ? *fresh.release() : *found;
}

}  // namespace

void run_in_background(std::function<void()> task) {
  BackgroundQueue& queue = background_queue();
  std::unique_lock lock(queue.mutex);
  queue.tasks.push_back(std::move(task));
  if (queue.tasks.size() > 1) return;
  lock.unlock();
  const auto run = [&queue] { queue.run(); };
  if (!attempt([&] { std::thread(run).detach(); }).ok()) run();
}

void forbid_slow_frees() { slow_frees_forbidden = true; }

std::shared_ptr<const void> slow_to_free(std::shared_ptr<const void> object) {
  return {nullptr, [object = std::move(object)](const void* /*nothing*/) mutable {
            if (!slow_frees_forbidden) return;
            // With no memory for the task, the object is freed here after all.
            static_cast<void>(attempt([&] { run_in_background([spent = std::move(object)] {}); }));
          }};
}

}  // namespace towline
