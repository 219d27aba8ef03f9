#include <towline/storage/layout/plan_cache.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

/// Returns a layout of `count` tensors of 2 by 4 bytes, which start `pitch` bytes apart.
std::shared_ptr<const Layout> spaced_layout(size_t count, uint64_t pitch,
                                            std::string_view prefix = "t") {
  std::vector<Layout::Entry> entries(count);
  for (size_t index = 0; index < count; ++index) {
    entries[index] = {text(prefix, index), View::contiguous({}, {2, 4}, index * pitch)};
  }
  return std::make_shared<const Layout>(std::move(entries));
}

class CachedCopies : public ::testing::Test {
 protected:
  /// Returns true if the cache has a plan for `local`. A hit does not look at the remote layout, so
  /// only a miss finds that an empty one lacks the tensors.
  bool hits(const std::shared_ptr<const Layout>& local, TensorsOf wanted = TensorsOf::kDestination,
            const RowSelection& rows = {}) {
    return attempt([&] { cache_.copy(Layout(), local, wanted, rows); }).ok();
  }

  const std::shared_ptr<const Layout> remote_ = spaced_layout(100, 1000);
  const std::shared_ptr<const Layout> local_ = spaced_layout(PlanCache::kFewestTensors, 8);
  PlanCache cache_;
};

TEST_F(CachedCopies, OnlyTheLastPlanIsKeptAndOnlyForItsDirection) {
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(cache_.copy(*remote_, local_, TensorsOf::kDestination, {}).runs(),
              plan_copy(*remote_, *local_).runs());
  }
  EXPECT_TRUE(hits(local_));
  EXPECT_FALSE(hits(spaced_layout(PlanCache::kFewestTensors, 8)));
  EXPECT_FALSE(hits(local_, TensorsOf::kDestination, {Dims{1}, Dims{0}}));
  EXPECT_EQ(cache_.copy(*remote_, local_, TensorsOf::kSource, {}).runs(),
            plan_copy(*local_, *remote_, TensorsOf::kSource).runs());
  EXPECT_TRUE(hits(local_, TensorsOf::kSource));
  EXPECT_FALSE(hits(local_));
  EXPECT_EQ(local_.use_count(), 1);
}

TEST_F(CachedCopies, FewTensorsChosenRowsAndLargePlansAreNotKept) {
  const auto few = spaced_layout(PlanCache::kFewestTensors - 1, 8);
  cache_.copy(*remote_, few, TensorsOf::kDestination, {});
  EXPECT_FALSE(hits(few));
  cache_.copy(*remote_, local_, TensorsOf::kDestination, {Dims{1}, Dims{0}});
  EXPECT_FALSE(hits(local_));

  std::vector<Layout::Entry> entries = local_->entries();
  entries.back().view = {{}, {2, 4}, {100, 2}, 1000};
  const auto gapped = std::make_shared<const Layout>(std::move(entries));
  ASSERT_GT(cache_.copy(*remote_, gapped, TensorsOf::kDestination, {}).runs().size(),
            gapped->entries().size());
  EXPECT_FALSE(hits(gapped));
}

TEST(CachedReshards, APlanIsReusedOnlyForTheSameSourceAndEqualTensorsAndRecipes) {
  const auto source = spaced_layout(3, 1000);
  const auto from = [](const char* name) { return Recipes{{"a0", {{{name}}}}}; };
  PlanCache cache;
  const auto first = cache.reshard(source, spaced_layout(1, 8, "a"), from("t1"));
  const auto layer = cache.reshard(source, spaced_layout(2, 8), {});
  EXPECT_EQ(cache.reshard(source, spaced_layout(1, 8, "a"), from("t1")), first);
  EXPECT_EQ(cache.reshard(source, spaced_layout(2, 8), {}), layer);

  EXPECT_EQ(cache.reshard(source, spaced_layout(1, 8, "a"), from("t2"))->runs()[0].source, 2000);
  EXPECT_EQ(first->runs()[0].source, 1000) << "a plan outlives its place in the cache";
  EXPECT_EQ(cache.reshard(source, spaced_layout(2, 500), {})->runs()[1].destination, 500);
  EXPECT_EQ(cache.reshard(spaced_layout(3, 700), spaced_layout(2, 500), {})->runs()[1].source, 700);
}

TEST(CachedReshards, APlanAboveTheLimitEmptiesTheCacheAndIsNotKept) {
  const Dims shape{PlanCache::kMaxWeight, 2};
  const auto large = [&](Dims strides) {
    return std::make_shared<const Layout>(
        std::vector<Layout::Entry>{{"w", {{}, shape, std::move(strides)}}});
  };
  const auto small = spaced_layout(2, 8);
  PlanCache cache;
  const std::weak_ptr early = cache.reshard(small, small, {});
  EXPECT_FALSE(early.expired());
  const std::weak_ptr late = cache.reshard(large({5, 2}), large({2, 1}), {});
  EXPECT_TRUE(late.expired());
  EXPECT_TRUE(early.expired());
}

}  // namespace
}  // namespace towline::test
