#include <towline/common/wait.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

TEST(InterruptScope, NestedChecksAllApplyTheOutermostFirst) {
  std::string asked;
  const InterruptScope outer([&] { asked += "outer "; });
  {
    const InterruptScope inner([&] { asked += "inner "; });
    heed_interrupts_now();
  }
  heed_interrupts_now();
  EXPECT_EQ(asked, "outer inner outer ");
}

TEST(InterruptScope, AnInnerScopeDoesNotHideAnInterruptFromAWait) {
  const InterruptScope control_c([] { throw CancelledError("interrupted"); });
  const InterruptScope quiet([] {});
  std::mutex mutex;
  std::condition_variable never;
  std::unique_lock lock(mutex);
  EXPECT_ERROR(wait_interruptibly(never, lock, std::nullopt, [] { return false; }), CancelledError,
               "interrupted");
}

TEST(InterruptScope, WaitsWithinACheckHeedOnlyTheirOwnScopes) {
  std::string asked;
  const InterruptScope signals([&] {
    const InterruptScope handler([&] { asked += "handler "; });
    heed_interrupts_now();
  });
  const InterruptScope call([&] { asked += "call "; });
  heed_interrupts_now();
  EXPECT_EQ(asked, "handler call ");
}

}  // namespace
}  // namespace towline::test
