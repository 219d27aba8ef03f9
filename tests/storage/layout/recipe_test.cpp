#include <random>

#include <towline/storage/layout/planner.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

View matrix(int64_t rows, int64_t columns, uint64_t offset = 0) {
  return View::contiguous({}, {rows, columns}, offset);
}

/// Returns the source offset of each destination byte.
Dims origins(const Plan& plan) {
  std::map<uint64_t, int64_t> by_destination;
  for (Plan::Cursor cursor(plan); !cursor.done(); cursor.advance(1)) {
    EXPECT_TRUE(by_destination.emplace(cursor.piece().destination, cursor.piece().source).second);
  }
  Dims found;
  for (const auto& [destination, source] : by_destination) found.push_back(source);
  return found;
}

Dims resharded(const View& wanted, const Recipe& recipe) {
  const Layout source({{"q", matrix(4, 2)}, {"k", matrix(2, 2, 100)}, {"wide", matrix(2, 5, 200)}});
  return origins(plan_reshard(source, Layout({{"w", wanted}}), {{"w", recipe}}));
}

TEST(Recipes, RowsAndColumnsAreCutAsTorchChunksThem) {
  EXPECT_EQ(resharded(matrix(2, 2), {{{"wide", {Excerpt::Split{1, 1, 4}}}}}),
            (Dims{202, 203, 207, 208}));
  EXPECT_EQ(resharded(matrix(2, 1), {{{"wide", {Excerpt::Split{-1, 2, 4}}}}}), (Dims{204, 209}));
  EXPECT_EQ(resharded(matrix(2, 0), {{{"wide", {Excerpt::Split{1, 3, 4}}}}}), Dims{});
  EXPECT_EQ(
      resharded(
          matrix(1, 1),
          {{{"q", {Excerpt::Narrow{0, 1, 2}, Excerpt::Split{0, 1, 2}, Excerpt::Narrow{1, 1, 1}}}}}),
      Dims{5});
}

TEST(Recipes, PartsAreSelectedViewedAndStacked) {
  const auto vector = [](int64_t size) { return View::contiguous({}, {size}); };
  EXPECT_EQ(resharded(vector(2), {{{"wide", {Excerpt::Select{1, -2}}}}}), (Dims{203, 208}));
  EXPECT_EQ(resharded(matrix(2, 2), {{{"wide", {Excerpt::Strided{1, {2, 2}, {2, 5}}}}}}),
            (Dims{201, 206, 203, 208}));
  const Excerpt fused{.parts = {{"q", {Excerpt::Select{0, 3}}}, {"k", {Excerpt::Select{0, 0}}}}};
  const Excerpt row{"wide", {Excerpt::Select{0, 1}, Excerpt::Narrow{0, 0, 4}}};
  EXPECT_EQ(resharded(matrix(4, 2), {{{.parts = {fused, row}, .dim = -1, .stacks = true}}}),
            (Dims{6, 205, 7, 206, 100, 207, 101, 208}));

  for (const int64_t offset : {int64_t{-1}, int64_t{3}, INT64_MAX}) {
    EXPECT_ERROR(resharded(vector(2), {{{"k", {Excerpt::Strided{offset, {2}, {1}}}}}}),
                 MismatchError, "does not lie within it");
  }
  EXPECT_ERROR(resharded(matrix(2, 4), {{{.parts = {fused, {"v"}}, .stacks = true}}}),
               NotFoundError, "the source has no tensor 'v'");
}

TEST(Recipes, RanksShareTheHeadsThatTheyOutnumber) {
  const auto fused = [](int64_t rank) {
    return resharded(matrix(2, 2), {{{"q", {Excerpt::Split{0, rank, 4, 4}}},
                                     {"k", {Excerpt::Split{0, rank, 4, 2}}}}});
  };
  EXPECT_EQ(fused(1), (Dims{2, 3, 100, 101}));
  EXPECT_EQ(fused(2), (Dims{4, 5, 102, 103}));
  EXPECT_ERROR(resharded(matrix(1, 2), {{{"k", {Excerpt::Split{0, 0, 3, 2}}}}}), MismatchError,
               "2 heads cannot be shared evenly by 3 ranks");
}

TEST(Recipes, AShardOfJoinedPartsTakesFromEach) {
  EXPECT_EQ(resharded(matrix(2, 1), {{{"q"}, {"k"}}, 0, Position{{3, 1}, {6, 2}}}), (Dims{7, 101}));
}

TEST(Recipes, TooMuchOrTooLittleIsRefused) {
  EXPECT_ERROR(resharded(matrix(5, 2), {{{"q"}, {"k"}}}), MismatchError,
               "'w': its shape is [6, 2] at the source");
  EXPECT_ERROR(resharded(matrix(7, 2), {{{"q"}, {"k"}}}), MismatchError,
               "and [7, 2] at the destination");
  EXPECT_ERROR(resharded(matrix(6, 2), {{{"q"}, {"wide"}}}), MismatchError,
               "cannot be joined along dim 0");
  EXPECT_ERROR(resharded(matrix(6, 2), {{{"q"}, {"v"}}}), NotFoundError, "no tensor 'v'");
  EXPECT_ERROR(resharded(matrix(2, 2), {{{"q", {Excerpt::Narrow{0, 3, 2}}}}}), MismatchError,
               "has no 2 indices from 3");
  EXPECT_ERROR(resharded(matrix(2, 2), {{{"q"}}, 0, Position{{3, 0}, {4, 2}}}), MismatchError,
               "does not lie within");
}

TEST(Plans, SplitAtAnyUnitMoveTheSameBytesEachWithinItsUnit) {
  std::mt19937 dice(1);
  for (int round = 0; round < 300; ++round) {
    const auto rows = static_cast<int64_t>(1 + dice() % 9);
    const auto columns = static_cast<int64_t>(1 + dice() % 9);
    Plan plan;
    plan.add(matrix(20, 20, dice() % 50).slice({3, 2}, {rows, columns}),
             matrix(rows, columns, dice() % 50));
    const uint64_t unit = 1 + dice() % 70;
    const auto side = static_cast<Plan::Side>(dice() % 2);
    Plan joined;
    for (const auto& [index, part] : plan.split(side, unit)) {
      for (Plan::Cursor cursor(part); !cursor.done(); cursor.advance(1)) {
        ASSERT_EQ(
            (side == Plan::Side::kSource ? cursor.piece().source : cursor.piece().destination) /
                unit,
            index);
      }
      for (const towline::Run& run : part.runs()) joined.add(run);
    }
    ASSERT_EQ(origins(joined), origins(plan));
  }
}

}  // namespace
}  // namespace towline::test
