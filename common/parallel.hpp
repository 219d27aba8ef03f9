#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

// This header spreads one long copy over the cores. The blocking copies through pinned rings,
// `fill_and_seal` and the code that finds and applies changes use it, on their caller's thread.

namespace towline {

/// Returns how many threads should share the copying of `bytes`. Starting a thread pays only for
/// some tens of megabytes.
int threads_to_copy(uint64_t bytes);

/// Returns how many threads should share `count` tasks that look for or apply changes in `bytes`.
int threads_to_scan(size_t count, uint64_t bytes);

/// Runs `work` on `threads` threads at once, of which this thread is one, and waits for them. The
/// calls must take their work from one queue, since there may be fewer if threads are short. Their
/// argument turns true once any has thrown, and the first error is thrown on.
void run_in_parallel(int threads, const std::function<void(const std::atomic<bool>& failed)>& work);

/// Calls `work(state, index)` for each index below `count`, on as many threads as suit a pass over
/// `bytes`. Each thread has a `State` of its own.
template <class State, class Work>
void for_each_in_parallel(size_t count, uint64_t bytes, const Work& work) {
  std::atomic<size_t> next = 0;
  run_in_parallel(threads_to_scan(count, bytes), [&](const std::atomic<bool>& failed) {
    State state{};
    for (size_t index = next++; index < count && !failed; index = next++) work(state, index);
  });
}

template <class Work>
void for_each_in_parallel(size_t count, uint64_t bytes, const Work& work) {
  for_each_in_parallel<bool>(count, bytes, [&](bool /*unused*/, size_t index) { work(index); });
}

}  // namespace towline
