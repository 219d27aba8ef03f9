#include <towline/storage/layout/box.hpp>
#include <towline/storage/layout/packing.hpp>
#include <towline/storage/layout/planner.hpp>

#include "support/expect.hpp"
#include "support/patterns.hpp"

namespace towline::test {
namespace {

using Runs = std::vector<towline::Run>;

View bytes(Dims shape, uint64_t offset = 0) {
  return View::contiguous({}, std::move(shape), offset);
}

Layout one(View view) { return Layout({{"w", std::move(view)}}); }

TEST(Planner, AnArenaMovesInOneRunPaddingAndAll) {
  const TensorSet arena = packed({10, 300, 0, 7});
  EXPECT_EQ(plan_copy(arena.layout(), arena.layout()).runs(), (Runs{{0, 0, 768 + 7}}));
}

TEST(Planner, NeverJoinsAcrossATensorThatWasNotAskedFor) {
  const Layout all({{"a", bytes({10})}, {"b", bytes({10}, 10)}, {"c", bytes({10}, 20)}});
  const Layout ends({{"a", bytes({10})}, {"c", bytes({10}, 20)}});
  EXPECT_EQ(plan_copy(ends, all, TensorsOf::kSource).runs(), (Runs{{0, 0, 10}, {20, 20, 10}}));
}

TEST(Planner, AColumnSliceIsOneStridedRun) {
  const View columns = bytes({100, 64}).slice({0, 8}, {100, 16});
  EXPECT_EQ(plan_copy(one(columns), one(bytes({100, 16}))).runs(), (Runs{{8, 0, 16, 100, 64, 16}}));
}

TEST(Planner, AdjacentRowsJoin) {
  const Layout cache = one(bytes({8, 100}));
  const Plan plan =
      plan_copy(cache, cache, TensorsOf::kDestination, {Dims{2, 3, 7}, Dims{0, 1, 2}});
  EXPECT_EQ(plan.runs(), (Runs{{200, 0, 200}, {700, 200, 100}}));
}

TEST(Planner, OffsetsPassThirtyTwoBits) {
  constexpr int64_t kRow = int64_t{3} << 30;
  const Plan plan = plan_copy(one(bytes({4, kRow})), one(bytes({2, kRow})), TensorsOf::kDestination,
                              {Dims{2, 3}});
  EXPECT_EQ(plan.runs(), (Runs{{2 * kRow, 0, 2 * kRow}}));
}

TEST(Planner, ATiedWeightNeedsOneOfItsNames) {
  const Layout tied({{"head", bytes({10})}, {"embedding", bytes({10})}});
  const Layout source({{"embedding", bytes({10}, 50)}});
  EXPECT_EQ(plan_copy(source, tied).runs(), (Runs{{50, 0, 10}}));
  EXPECT_EQ(plan_copy(tied, tied).nbytes(), 10);
  EXPECT_ERROR(plan_copy(one(bytes({10})), tied), NotFoundError, "no tensor 'head'");
}

TEST(Planner, RefusesADestinationThatWouldGetTwoValues) {
  const Layout overlapping({{"a", bytes({10})}, {"b", bytes({10}, 5)}});
  const Layout apart({{"a", bytes({10})}, {"b", bytes({10}, 10)}});
  EXPECT_ERROR(plan_copy(apart, overlapping), MismatchError, "'a' and 'b' overlap");
  EXPECT_NO_THROW(plan_copy(overlapping, overlapping));
  EXPECT_ERROR(plan_copy(one(bytes({4})), one({{}, {4}, {0}})), MismatchError, "in one place");
}

TEST(Planner, NamesTheFieldThatDiffers) {
  const View half = View::contiguous(DType::named("float16"), {4, 8});
  const View brain = View::contiguous(DType::named("bfloat16"), {4, 8});
  EXPECT_ERROR(plan_copy(one(half), one(brain)), MismatchError,
               "tensor 'w': its dtype is float16 at the source and bfloat16 at the destination");
  EXPECT_ERROR(plan_copy(one(bytes({4, 8})), one(bytes({8, 4}))), MismatchError, "shape is [4, 8]");
  EXPECT_ERROR(plan_copy(one(bytes({0, 8})), one(bytes({0, 4}))), MismatchError, "shape is [0, 8]");
}

TEST(Planner, RefusesBadRows) {
  const auto plan = [](const RowSelection& rows) {
    plan_copy(one(bytes({8, 4})), one(bytes({6, 4})), TensorsOf::kDestination, rows);
  };
  EXPECT_ERROR(plan({Dims{8}, Dims{0}}), MismatchError,
               "row 8 is outside the 8 rows at the source");
  EXPECT_ERROR(plan({Dims{0}, Dims{-1}}), MismatchError, "row -1 is outside");
  EXPECT_ERROR(plan({Dims{0, 1}, Dims{3, 3}}), InvalidArgumentError, "row 3 of the destination");
  EXPECT_ERROR(plan({Dims{0, 1}, Dims{999, 999}}), InvalidArgumentError, "listed twice");
  EXPECT_ERROR(plan({Dims{0, 1}, Dims{3}}), MismatchError, "2 rows at the source cannot fill 1");
  EXPECT_ERROR(plan({Dims{0}, Dims{0}, 2}), MismatchError, "no dim 2");
  EXPECT_ERROR(plan({Dims{0}, Dims{0}, 1}), MismatchError, "its shape is");
}

TEST(Planner, ShardsMustCoverExactlyOnce) {
  const TensorBox top{{0, 0}, {2, 4}};
  const TensorBox middle{{1, 0}, {2, 4}};
  EXPECT_ERROR(check_cover(std::vector{top}, 16), MismatchError, "hold 8 of the destination's 16");
  EXPECT_ERROR(check_cover(std::vector{top, middle}, 16), MismatchError, "element at [1, 0]");
}

}  // namespace
}  // namespace towline::test
