#include <towline/common/log.hpp>
#include <towline/transport/backend/backlog.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

class TestJob final : public Job {
 public:
  TestJob(uint64_t slices, Rails near) {
    Batch batch{.local = {}, .plan = {}, .near = near};
    batch.plan.add(Run{0, 0, slices * Backlog::kSliceBytes});
    batch_ = std::make_shared<Batch>(std::move(batch));
  }

  std::vector<Code> endings;

 private:
  void moved(const Status& status) override { endings.push_back(status.code()); }
};

class Backlogs : public ::testing::Test {
 protected:
  std::shared_ptr<TestJob> add(uint64_t slices, bool urgent, Rails near = kAllRails) {
    auto job = std::make_shared<TestJob>(slices, near);
    backlog_.add(job, urgent);
    return job;
  }

  /// Takes the next slice. The slice has no job if the backlog has none.
  Slice take(const SliceLimits& limits = {}) { return backlog_.take(limits).value_or(Slice{}); }

  const Status cut_{Code::kConnection, "cut"};
  Backlog backlog_;
};

TEST_F(Backlogs, LargerSlicesShrinkTowardsTheEndOfTheLastJob) {
  const auto job = add(41, false);
  std::vector<uint64_t> sizes;
  while (job->endings.empty()) {
    Slice slice = take({.max_bytes = 4 * kMiB});
    sizes.push_back(slice.bytes / kMiB);
    backlog_.land(std::move(slice));
  }
  std::vector<uint64_t> expected(3, 4);
  expected.insert(expected.end(), 7, 2);
  expected.insert(expected.end(), 15, 1);
  EXPECT_EQ(sizes, expected);
}

TEST_F(Backlogs, SlicesStayLargeWhileAnotherJobWaits) {
  add(4, false);
  add(4, false);
  EXPECT_EQ(take({.max_bytes = 4 * kMiB}).bytes, 4 * kMiB);
  EXPECT_EQ(take({.max_bytes = 4 * kMiB}).bytes, kMiB);
}

TEST_F(Backlogs, UrgentSlicesPassBulkAndNeverQueueBehindIt) {
  const auto bulk = add(100, false);
  EXPECT_EQ(take({.urgent_only = true}).job, nullptr);
  EXPECT_EQ(take().job, bulk);
  const auto urgent = add(2, true);
  EXPECT_EQ(take({.carries_bulk = true}).job, nullptr);
  EXPECT_EQ(take({.urgent_only = true}).job, urgent);
  EXPECT_EQ(take().job, urgent);
  EXPECT_EQ(take({.carries_bulk = true}).job, bulk);
}

TEST_F(Backlogs, BulkIsSlowedButNotStopped) {
  const auto bulk = add(100, false);
  add(1000, true);
  int bulk_slices = 0;
  for (int taken = 0; taken < 170; ++taken) bulk_slices += take().job == bulk ? 1 : 0;
  EXPECT_EQ(bulk_slices, 10);
}

TEST_F(Backlogs, ASliceThatIsPutBackGoesFirstAndTheJobWaitsForIt) {
  const auto job = add(3, false);
  Slice lost = take();
  backlog_.land(take());
  backlog_.put_back(lost, cut_);
  Slice again = take();
  EXPECT_EQ(again.start.piece().source, 0);
  EXPECT_EQ(again.bytes, Backlog::kSliceBytes);
  backlog_.land(take());
  EXPECT_THAT(job->endings, ::testing::IsEmpty());
  backlog_.land(again);
  EXPECT_EQ(job->endings, std::vector{Code::kOk});
}

TEST_F(Backlogs, ASliceThatNoPathCarriesFailsItsJob) {
  const auto job = add(1, false);
  for (int tries = 0; tries < 17; ++tries) backlog_.put_back(take(), cut_);
  EXPECT_EQ(job->endings, std::vector{Code::kConnection});
}

TEST_F(Backlogs, AFailedJobEndsOnceWhenItsSlicesAreBack) {
  const auto job = add(5, false);
  const auto next = add(1, false);
  Slice first = take();
  Slice second = take();
  backlog_.fail(job, {Code::kCancelled, "cancelled"});
  backlog_.land(first);
  EXPECT_THAT(job->endings, ::testing::IsEmpty());
  backlog_.put_back(second, cut_);
  EXPECT_EQ(take().job, next);
  backlog_.close(cut_);
  EXPECT_EQ(job->endings, std::vector{Code::kCancelled});
  EXPECT_EQ(add(1, true)->endings, std::vector{Code::kConnection});
}

TEST_F(Backlogs, AJobStaysOnItsNearRailsWhileOneIsAlive) {
  const auto left = add(9, false, 0b01);
  for (int more = 0; more < 100; ++more) add(1, false, 0b01);
  const auto right = add(9, false, 0b10);
  EXPECT_EQ(take({.rail = 0b010, .alive = 0b111}).job, right);
  EXPECT_EQ(take({.rail = 0b100, .alive = 0b111}).job, nullptr);
  EXPECT_EQ(take({.rail = 0b100, .alive = 0b110}).job, left);
}

TEST_F(Backlogs, TheDebugLogFollowsEachSlice) {
  add(2, false)->trace_id = 7;
  ::testing::internal::CaptureStderr();
  set_debug_log(true);
  backlog_.put_back(take(), cut_);
  backlog_.land(take());
  backlog_.drop(take(), cut_);
  set_debug_log(false);
  const std::string log = ::testing::internal::GetCapturedStderr();
  for (const char* event : {"was taken", "was put back: cut", "landed", "was dropped: cut"}) {
    EXPECT_THAT(log, ::testing::HasSubstr(text("transfer 7: a slice of 1048576 bytes ", event)));
  }
}

}  // namespace
}  // namespace towline::test
