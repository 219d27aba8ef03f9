#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

// This header spreads one long copy over the cores. The blocking copies through pinned rings and
// `fill_and_seal` use it, on their caller's thread.

namespace towline {

/// Returns how many threads should share the copying of `bytes`. Starting a thread pays only for
/// some tens of megabytes.
int threads_to_copy(uint64_t bytes);

/// Runs `work` on `threads` threads at once, of which this thread is one, and waits for them. The
/// calls must take their work from one queue, since there may be fewer if threads are short. Their
/// argument turns true once any has thrown, and the first error is thrown on.
void run_in_parallel(int threads, const std::function<void(const std::atomic<bool>& failed)>& work);

}  // namespace towline
