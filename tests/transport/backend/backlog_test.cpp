#include <towline/common/log.hpp>
#include <towline/transport/backend/backlog.hpp>
#include <towline/transport/backend/stretches.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

class TestJob final : public Job {
 public:
  explicit TestJob(std::shared_ptr<const Batch> batch) { batch_ = std::move(batch); }

  std::vector<Code> endings;

 private:
  void moved(const Status& status) override { endings.push_back(status.code()); }
};

class Backlogs : public ::testing::Test {
 protected:
  std::shared_ptr<TestJob> add(std::shared_ptr<const Batch> batch, bool urgent = false) {
    auto job = std::make_shared<TestJob>(std::move(batch));
    backlog_.add(job, urgent);
    return job;
  }

  std::shared_ptr<TestJob> add(uint64_t slices, bool urgent, Affinity affinity = {}) {
    const auto batch = std::make_shared<Batch>();
    batch->plan.add(towline::Run{0, 0, slices * Backlog::kSliceBytes});
    batch->affinity = affinity;
    return add(batch, urgent);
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

TEST_F(Backlogs, AJobStaysOnTheRailsOfItsAffinity) {
  backlog_.assign(Affinity{1}, 0b001);
  backlog_.assign(Affinity{2}, 0b010);
  backlog_.assign(Affinity{3}, 0b100);
  const auto left = add(9, false, Affinity{1});
  for (int more = 0; more < 100; ++more) add(1, false, Affinity{1});
  const auto right = add(9, false, Affinity{2});
  EXPECT_EQ(backlog_.rails_to_wake(0b111, WakeScope::kAll), 0b011);
  EXPECT_EQ(take({.rail = 1}).job, right);
  EXPECT_EQ(take({.rail = 2}).job, nullptr);
  backlog_.assign(Affinity{1}, 0b100);
  EXPECT_EQ(take({.rail = 2}).job, left);
  backlog_.assign(Affinity{1}, {});
  EXPECT_EQ(take().job, left) << "a path with no rail takes anything";
}

TEST_F(Backlogs, ASmallJobWakesOneLiveRailOfEachOfItsAffinitiesAndNoOther) {
  backlog_.assign(Affinity{1}, 0b00011);
  backlog_.assign(Affinity{2}, 0b01100);
  backlog_.assign(Affinity{3}, 0b10000);
  add(9, false, Affinity{3});
  add(1, true, Affinity{1});
  add(1, true, Affinity{2});
  EXPECT_EQ(backlog_.rails_to_wake(0b11010, WakeScope::kTiny), 0b01010);
  EXPECT_EQ(backlog_.rails_to_wake(0b11111, WakeScope::kTiny).count(), 2);
}

TEST_F(Backlogs, PagesThatAlternateBetweenZonesStillGoInLongSlices) {
  const auto batch = std::make_shared<Batch>();
  for (uint64_t page = 0; page < 256; ++page)
    batch->plan.add({page % 2 * kMiB + 200 * page, 200 * page, 100});
  const std::vector<Zone> here{{kMiB, {0}}};
  const std::vector<Zone> there{{kMiB, {1}}, {2 * kMiB, {2}}};
  assign_affinities(*batch, here, there,
                    [](const auto&, const PortCosts& far) { return Affinity{far[0]}; });
  add(batch);
  for (const uint64_t zone : {0, 1}) {
    const Slice slice = take();
    EXPECT_EQ(slice.bytes, 128 * 100);
    EXPECT_EQ(slice.start.piece().source / kMiB, zone);
  }
}

TEST_F(Backlogs, EachByteOfAJobGoesByTheRailOfItsOwnZones) {
  const auto batch = std::make_shared<Batch>();
  batch->plan.add(towline::Run{0, 0, 6 * kMiB});
  const std::vector<Zone> here{{3 * kMiB + 5, {0}}, {6 * kMiB, {1}}};
  const std::vector<Zone> there{{kMiB, {0}}, {kMiB, {9}}, {8 * kMiB, {2}}};
  assign_affinities(*batch, here, there, [&](const PortCosts& ours, const PortCosts& theirs) {
    const unsigned rail = ours[0] + theirs[0];
    backlog_.assign(Affinity{1 + rail}, Rails().set(rail));
    return Affinity{1 + rail};
  });
  const auto job = add(batch);
  std::map<size_t, Region> carried;
  for (const size_t rail : {3, 1, 0, 2}) {
    while (std::optional<Slice> slice = backlog_.take({.rail = rail})) {
      Region& bytes = carried.try_emplace(rail, slice->start.piece().source, 0).first->second;
      EXPECT_EQ(slice->start.piece().source, bytes.end());
      bytes.size += slice->bytes;
      backlog_.land(std::move(*slice));
    }
  }
  const std::map<size_t, Region> expected{
      {0, {0, kMiB}}, {2, {kMiB, 2 * kMiB + 5}}, {3, {3 * kMiB + 5, 3 * kMiB - 5}}};
  EXPECT_EQ(carried, expected);
  EXPECT_EQ(job->endings, std::vector{Code::kOk});
}

TEST_F(Backlogs, MeasuredPagesAreCutInWholeStretchesAndCanBeCutAgain) {
  const auto batch = std::make_shared<Batch>();
  batch->plan.add(towline::Run{0, 0, 100, 1000, 200, 100});
  const std::vector<Zone> zone{{kMiB, {0}}};
  assign_affinities(*batch, zone, zone, [](const auto&, const auto&) { return Affinity{1}; });
  const auto job = add(batch);
  backlog_.land(take({.max_pieces = 200}));
  backlog_.put_back(take({.max_pieces = 256}), cut_);
  std::vector<uint64_t> first_pages;
  while (job->endings.empty()) {
    Slice slice = take({.max_pieces = 150});
    first_pages.push_back(slice.start.piece().source / 200);
    backlog_.land(std::move(slice));
  }
  EXPECT_EQ(first_pages, (std::vector<uint64_t>{192, 320, 448, 576, 704, 832, 960}));
  EXPECT_FALSE(backlog_.has_jobs());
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
