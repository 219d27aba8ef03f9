#pragma once

#include <towline/common/log.hpp>

#include "support/backend_test.hpp"
#include "support/failing_heap.hpp"

namespace towline::test {

struct Trial {
  /// True if the transfer got as far as the first fault.
  bool faulted;
  Status outcome;
};

/// Starts a transfer and waits for its end, while the heap fails as it is told to.
template <class Start>
Trial run_failing(uint64_t spared, uint64_t count, const char* thread, const Start& start) {
  std::optional<Transfer> transfer;
  const FailingHeap heap(spared, count, thread);
  const Status started = attempt([&] { start(transfer); });
  // Neither wait calls the heap.
  for (int spins = 0; transfer && !transfer->done() && spins < 200; ++spins) {
    std::this_thread::sleep_for(50us);
  }
  const bool ended = !transfer || eventually([&] { return transfer->done(); });
  const bool faulted = FailingHeap::mend();
  if (!ended) return {faulted, {Code::kTimeout, "the transfer never ended"}};
  return {faulted, transfer ? transfer->outcome() : started};
}

/// A test that fails allocations on every backend. No failure may cut a loop's task short, since
/// the rest of that task would be lost.
class AllocationTest : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    lost_tasks = 0;
    set_log_sink([](LogLevel /*level*/, std::string_view line) {
      if (line.starts_with("a transport task failed") || line.starts_with("an event's callback")) {
        ++lost_tasks;
      }
    });
  }

  void TearDown() override {
    set_log_sink(nullptr);
    EXPECT_EQ(lost_tasks, 0);
    BackendTest::TearDown();
  }

  static AgentOptions on_one_rail() {
    AgentOptions settings = options();
    if (in_guest()) settings.nic = "rxe0";
    return settings;
  }

  /// Calls `try_once(spared, count)` with one more allocation spared each time, until it says that
  /// none failed. First one allocation fails, and then all from that one on. A simulated device
  /// needs the heap to say when its copies have ended, so it gets only the first.
  template <class TryOnce>
  static void for_each_fault(const TryOnce& try_once, uint64_t step = 1) {
    for (const uint64_t count : {uint64_t{1}, FailingHeap::kAll}) {
      if (count > 1 && test_device() != nullptr) return;
      for (uint64_t spared = 0; !HasFailure(); spared += step) {
        SCOPED_TRACE(text(count == 1 ? "one fails" : "all fail", " after ", spared));
        if (!try_once(spared, count)) break;
      }
    }
  }

 private:
  static inline std::atomic<int> lost_tasks = 0;
};

}  // namespace towline::test
