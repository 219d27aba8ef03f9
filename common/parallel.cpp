#include <algorithm>
#include <exception>
#include <thread>
#include <vector>

#include <towline/common/error.hpp>
#include <towline/common/parallel.hpp>
#include <towline/common/system.hpp>
#include <towline/common/units.hpp>

namespace towline {

int threads_to_copy(uint64_t bytes) {
  constexpr uint64_t kLeastForAThread = 32 * kMiB;
  return static_cast<int>(std::clamp<uint64_t>(bytes / kLeastForAThread, 1, copying_cores()));
}

int threads_to_scan(size_t count, uint64_t bytes) {
  constexpr uint64_t kLeastForAThread = 2 * kMiB;
  const uint64_t useful = std::min<uint64_t>(count, bytes / kLeastForAThread);
  return static_cast<int>(std::clamp<uint64_t>(useful, 1, copying_cores()));
}

void run_in_parallel(int threads,
                     const std::function<void(const std::atomic<bool>& failed)>& work) {
  std::atomic<bool> failed = false;
  std::exception_ptr error;
  const auto run = [&] {
    try {
      work(failed);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  };
  std::vector<std::jthread> others;
  while (std::ssize(others) + 1 < threads && attempt([&] { others.emplace_back(run); }).ok()) {
  }
  run();
  others.clear();
  if (error) std::rethrow_exception(error);
}

}  // namespace towline
