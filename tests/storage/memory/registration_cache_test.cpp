#include <bitset>
#include <latch>
#include <random>

#include <towline/storage/memory/registration_cache.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

using Regions = std::vector<Region>;

TEST(MergeRegions, EveryKindOfNeighbour) {
  EXPECT_EQ(merge_regions({{100, 10}, {110, 20}, {125, 10}}), (Regions{{100, 35}}));
  EXPECT_EQ(merge_regions({{0, 100}, {10, 5}, {0, 100}}), (Regions{{0, 100}}));
  EXPECT_EQ(merge_regions({{11, 1}, {10, 0}, {0, 10}}), (Regions{{0, 10}, {11, 1}}));
  EXPECT_EQ(merge_regions({{5, 0}}), Regions{});
  EXPECT_EQ(merge_regions({{0, 1}, {8191, 1}, {12288, 1}}, 4096), (Regions{{0, 8192}, {12288, 1}}));
  EXPECT_ERROR(merge_regions({{UINT64_MAX, 2}}), InvalidArgumentError, "past the end");
}

TEST(MergeRegions, IsTheUnionInTheFewestRegions) {
  std::mt19937 random(1);
  const auto bytes_of = [](const Regions& regions) {
    std::bitset<256> bytes;
    for (const Region& region : regions) {
      for (uint64_t at = region.start; at < region.end(); ++at) bytes.set(at);
    }
    return bytes;
  };
  for (int round = 0; round < 2000; ++round) {
    Regions regions(random() % 12);
    for (Region& region : regions) region = {random() % 200, random() % 30};
    const Regions merged = merge_regions(regions);
    ASSERT_EQ(bytes_of(merged), bytes_of(regions));
    for (size_t i = 1; i < merged.size(); ++i) ASSERT_LT(merged[i - 1].end(), merged[i].start);
  }
}

TEST(Allocation, IsZeroedAndStartsOnAHugePage) {
  const auto allocation = Allocation::create(5 * kMiB + 1);
  EXPECT_EQ(allocation->region().start % (2 * kMiB), 0);
  EXPECT_EQ(allocation->data()[5 * kMiB], std::byte{0});
  EXPECT_ERROR(Allocation::create(uint64_t{1} << 60U), ResourceError, "cannot allocate 1.0 EiB");
}

class CacheTest : public ::testing::Test {
 protected:
  static constexpr uint64_t kLimit = kMiB;
  static constexpr uint64_t kStep = 160 * kKiB;
  static constexpr uint64_t kHole = 8 * kKiB;

  /// Returns a part of `arena_` that has an owner of its own.
  Span owned(uint64_t offset, uint64_t size) const {
    std::byte* data = arena_->data() + offset;
    return {data, size, std::make_shared<Allocation>(data, size, nullptr)};
  }
  Span view(uint64_t offset, uint64_t size) const {
    return {arena_->data() + offset, size, arena_};
  }

  std::vector<Span> with_holes(uint64_t count, uint64_t hole = kHole) const {
    std::vector<Span> spans;
    while (spans.size() < count) spans.push_back(owned(spans.size() * kStep, kStep - hole));
    return spans;
  }

  RegisteredMemory acquire(const std::vector<Span>& spans, Access access = Access::kLocalWrite) {
    return cache_.acquire(spans, access);
  }

  std::shared_ptr<Allocation> arena_ = Allocation::create(8 * kMiB);
  Regions made_;  ///< As offsets into `arena_`.
  int live_ = 0;
  uint64_t room_ = UINT64_MAX;
  RegistrationCache cache_{[this](Region region, Access /*access*/, Device* /*device*/) {
                             if (region.size > room_) throw ResourceError("the device is full");
                             made_.push_back({region.start - arena_->region().start, region.size});
                             ++live_;
                             room_ -= region.size;
                             return std::shared_ptr<void>(this, [this, region](void*) {
                               --live_;
                               room_ += region.size;
                             });
                           },
                           kLimit};
};

TEST_F(CacheTest, ARegistrationStaysUntilTheLastLifetimeThatUsesItEnds) {
  const std::vector spans{view(0, kStep)};
  std::shared_ptr<Allocation> last;
  for (int client = 0; client < 3; ++client) {
    const auto lifetime = Allocation::create(0);
    cache_.acquire(spans, Access::kRemoteWrite, lifetime.get());
    last = lifetime;
  }
  EXPECT_EQ(made_.size(), 1);
  EXPECT_EQ(live_, 1);
  last.reset();
  EXPECT_EQ(live_, 0);

  cache_.acquire(spans, Access::kRemoteWrite);
  cache_.acquire(spans, Access::kRemoteWrite, Allocation::create(0).get());
  EXPECT_EQ(live_, 1) << "it was acquired with no lifetime";
}

TEST_F(CacheTest, RepeatsOverlapsAndEmptySpansCostOneRegistration) {
  acquire({view(0, 1000), view(0, 1000), view(500, 1000), view(kMiB, 0)});
  acquire({view(100, 100)});
  EXPECT_EQ(made_, (Regions{{0, 1500}}));
}

TEST_F(CacheTest, RegistersOnlyWhatIsMissing) {
  acquire({view(100'000, 100'000)});
  const RegisteredMemory all = acquire({view(0, 300'000)});
  EXPECT_EQ(made_, (Regions{{100'000, 100'000}, {0, 100'000}, {200'000, 100'000}}));
  const uint64_t base = arena_->region().start;
  EXPECT_EQ(all.find(base + 199'999)->region, (Region{base + 100'000, 100'000}));
  EXPECT_EQ(all.find(base + 300'000), nullptr);
}

TEST_F(CacheTest, NeverMergesAcrossRights) {
  acquire({view(0, 1000)}, Access::kRemoteWrite);
  acquire({view(0, 1000)}, Access::kRemoteRead);
  EXPECT_EQ(made_.size(), 2);
}

TEST_F(CacheTest, SplitsAtTheDevicesLimit) {
  acquire({view(0, 2 * kLimit + 5)});
  EXPECT_EQ(made_, (Regions{{0, kLimit}, {kLimit, kLimit}, {2 * kLimit, 5}}));
}

TEST_F(CacheTest, AnAddressAloneIsNoKey) {
  for (int cycle = 0; cycle < 100'000; ++cycle) acquire({owned(0, 4096)});
  EXPECT_EQ(made_.size(), 100'000);
  EXPECT_EQ(live_, 0);
}

TEST_F(CacheTest, NeighboursShareARegistrationThatDiesWithEither) {
  Span first = owned(0, 5000);
  const Span second = owned(5064, 5000);
  std::optional held = acquire({first, second});
  EXPECT_EQ(made_, (Regions{{0, 10'064}}));

  first = {};
  EXPECT_EQ(live_, 1) << "a transfer may still be using it";
  held.reset();
  EXPECT_EQ(live_, 0);
  acquire({second});
  EXPECT_EQ(made_.back(), (Region{5064, 5000}));
}

TEST_F(CacheTest, ARemoteKeyCoversNoByteBetweenItsTensors) {
  for (const Access access : {Access::kRemoteRead, Access::kRemoteWrite}) {
    for (const uint64_t hole : {uint64_t{1}, uint64_t{64}, kHole}) {
      made_.clear();
      Regions granted;
      while (granted.size() < 12) granted.push_back({granted.size() * kStep, kStep - hole});
      acquire(with_holes(12, hole), access);
      EXPECT_EQ(made_, granted);
    }
    made_.clear();
    acquire(with_holes(3, 0), access);
    EXPECT_EQ(made_, (Regions{{0, 3 * kStep}})) << "tensors with nothing between them share a key";
  }
}

TEST_F(CacheTest, APartIsNotGrantedUnderTheKeyOfTheWhole) {
  const uint64_t base = arena_->region().start;
  std::optional whole = acquire({view(0, 3000)}, Access::kRemoteRead);
  const RegisteredMemory part = acquire({view(1000, 1000)}, Access::kRemoteRead);
  ASSERT_EQ(part.parts().size(), 1);
  EXPECT_EQ(part.parts()[0].region, (Region{base + 1000, 1000}));
  EXPECT_EQ(live_, 2) << "the first grant still has its key";
  whole.reset();
  EXPECT_EQ(live_, 1);

  for (int repeat = 0; repeat < 3; ++repeat) {
    acquire({view(0, 3000)}, Access::kRemoteRead);
    acquire({view(1000, 1000)}, Access::kRemoteRead);
  }
  EXPECT_EQ(made_, (Regions{{0, 3000}, {1000, 1000}, {0, 1000}, {2000, 1000}}));
}

TEST_F(CacheTest, LocalRegistrationsPinNoPageBetweenTheirTensors) {
  acquire(with_holes(12));
  ASSERT_EQ(made_.size(), 12);
  for (const Region& region : made_) EXPECT_EQ(region.size, kStep - kHole);
}

TEST(Cache, ASlowRegistrationHoldsUpNeitherHitsNorFrees) {
  std::latch started(1);
  std::latch released(1);
  RegistrationCache cache(
      [&](Region region, Access /*access*/, Device* /*device*/) {
        if (region.size == kMiB) {
          started.count_down();
          released.wait();
        }
        return std::make_shared<int>();
      },
      UINT64_MAX);
  Memory small(Allocation::create(100));
  cache.acquire(small.spans(), Access::kLocalWrite);
  const std::jthread slow(
      [&] { cache.acquire(Memory(Allocation::create(kMiB)).spans(), Access::kLocalWrite); });
  started.wait();
  const std::weak_ptr handle = cache.acquire(small.spans(), Access::kLocalWrite).parts()[0].handle;
  small = {};
  EXPECT_TRUE(handle.expired());
  released.count_down();
}

TEST_F(CacheTest, AFailureLeavesItUsable) {
  room_ = 0;
  EXPECT_ERROR(acquire({view(0, 1000)}), ResourceError, "full");
  room_ = 1000;
  EXPECT_EQ(acquire({view(0, 1000)}).parts().size(), 1);
}

}  // namespace
}  // namespace towline::test
