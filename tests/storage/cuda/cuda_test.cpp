// These tests cover the CUDA layer's own calls, on the stand-in driver.

#include <dlfcn.h>

#include <iterator>
#include <sstream>

#include <towline/storage/cuda/cuda.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/storage/layout/planner.hpp>
#include <towline/storage/memory/registration_cache.hpp>

#include "support/device_test.hpp"
#include "support/dice.hpp"

namespace towline::test {
namespace {

class CudaLayer : public MemoryTest, public Dice {
 protected:
  void SetUp() override { REQUIRE_MEMORY("standin"); }
};

TEST_F(CudaLayer, ThousandsOfPagesCostOneLaunch) {
  constexpr int64_t kPages = 5000;
  const TensorSet cache = shaped({kPages, 512});
  const TensorSet pages = pinned_like(cache, 1);
  const RowSelection rows{.destination = shuffled(kPages)};
  const Plan plan = plan_copy(pages.layout(), cache.layout(), TensorsOf::kDestination, rows);
  const uint64_t launches = driver_controls().launches;
  const uint64_t memcpys = driver_controls().memcpys;
  copy_now(plan, pages.memory(), cache.memory());
  EXPECT_EQ(driver_controls().launches - launches, 1);
  EXPECT_EQ(driver_controls().memcpys - memcpys, 1) << "the kernel's table";

  const TensorSet back = pinned_like(cache);
  copy_now(plan_copy(cache.layout(), back.layout(), TensorsOf::kDestination, {rows.destination}),
           cache.memory(), back.memory());
  EXPECT_TRUE(holds(back, 1));
}

TEST_F(CudaLayer, TheKernelsHaveCodeForEveryGpuThatTheToolkitSupports) {
  std::istringstream listed(TOWLINE_GPU_CODES);
  const std::vector<unsigned> capabilities(std::istream_iterator<unsigned>(listed), {});
  EXPECT_FALSE(capabilities.empty());
  for (const unsigned each : capabilities) EXPECT_TRUE(driver_controls().runs_on(each)) << each;
  EXPECT_FALSE(driver_controls().runs_on(30));
}

TEST_F(CudaLayer, AWholeArenaIsOneCopyAndNoLaunch) {
  const TensorSet arena = packed({3 * kMiB, 5, 70'000});
  const TensorSet source = pinned_like(arena, 1);
  const uint64_t launches = driver_controls().launches;
  const uint64_t memcpys = driver_controls().memcpys;
  source.copy_to(arena);
  EXPECT_EQ(driver_controls().launches - launches, 0);
  EXPECT_EQ(driver_controls().memcpys - memcpys, 1);
}

TEST_F(CudaLayer, ItLeavesNoContextAndNoHandleBehind) {
  const auto round = [] { EXPECT_TRUE(holds(scattered({100, 7, 9, 11, 13, 300'000}, 1), 1)); };
  round();
  const int64_t live = driver_controls().live;
  round();
  EXPECT_EQ(driver_controls().live, live);
  EXPECT_EQ(driver_controls().current(), -1);
}

TEST_F(CudaLayer, AStreamThatIsCapturingAGraphIsRefused) {
  const auto end_capture = driver_controls().capture(nullptr);
  EXPECT_ERROR(Event::record(*test_device()->current_stream()), InvalidArgumentError, "capturing");
  end_capture();
}

TEST_F(CudaLayer, AGpuThatIsNotThereIsNamed) {
  EXPECT_ERROR(cuda::device(7), ResourceError, "cannot use cuda:7: this process sees 4 GPUs");
}

/// A fixture that counts the registrations of memory that Towline did not allocate.
class Adopted : public CudaLayer {
 protected:
  void use(Region region, Access access = Access::kLocalWrite) {
    const auto owner = cuda::adopt(0, region, nullptr);
    cache_.acquire(std::array{Span{static_cast<std::byte*>(region.pointer()), region.size, owner}},
                   access);
  }

  std::vector<Region> made_;
  int live_ = 0;
  RegistrationCache cache_{[this](Region region, Access /*access*/, Device* device) {
                             EXPECT_EQ(device, test_device());
                             made_.push_back(region);
                             ++live_;
                             return std::shared_ptr<void>(this, [this](void*) { --live_; });
                           },
                           UINT64_MAX};
};

TEST_F(Adopted, ABufferIsRegisteredOnceUntilItHasGone) {
  auto buffer = test_device()->allocate(kMiB);
  const Region first = buffer->region();
  use({first.start + 512, 100});
  use({first.start + 4096, 100});
  EXPECT_THAT(made_, ::testing::ElementsAre(first));

  buffer = nullptr;
  buffer = test_device()->allocate(kMiB);
  use({buffer->region().start + 512, 100});
  EXPECT_THAT(made_, ::testing::ElementsAre(first, buffer->region()));
  EXPECT_TRUE(eventually([&] { return use(buffer->region()), live_ == 1; }));
}

TEST_F(Adopted, PeersGetRightsToTheGrantedBytesAndNotToTheBuffer) {
  const auto buffer = test_device()->allocate(kMiB);
  const Region granted{buffer->region().start + 70'000, 100};
  use(granted, Access::kRemoteRead);
  use(granted, Access::kRemoteWrite);
  use(granted, Access::kRemoteRead);
  EXPECT_THAT(made_, ::testing::ElementsAre(granted, granted));
}

TEST_F(Adopted, ABufferThatANicHoldsIsLetGoWithNoFurtherCallThoughASweepHasFailed) {
  const auto deregistered = std::make_shared<std::atomic<bool>>();
  RegistrationCache nic(
      [deregistered](Region region, Access /*access*/, Device* device) {
        device->offer_to_nic(whole_pages(region));
        return std::shared_ptr<void>(nullptr, [deregistered](void*) { *deregistered = true; });
      },
      UINT64_MAX);
  auto buffer = test_device()->allocate(kMiB);
  nic.acquire(Memory(cuda::adopt(0, buffer->region(), nullptr)).spans(), Access::kLocalWrite);
  driver_controls().failing_lookups = 1;
  EXPECT_TRUE(eventually([] { return driver_controls().failing_lookups == 0; }));
  EXPECT_FALSE(*deregistered);
  buffer = nullptr;
  EXPECT_TRUE(eventually([&] { return deregistered->load(); }));
}

TEST_F(Adopted, ADeadBuffersRegistrationNeverServesAnotherAtItsAddress) {
  const auto memory = test_device()->allocate(kMiB);
  use(memory->region());
  cache_.acquire(Memory(memory).spans(), Access::kLocalWrite);
  EXPECT_THAT(made_, ::testing::ElementsAre(memory->region(), memory->region()));
}

TEST_F(CudaLayer, ScratchComesFromTheFrameworkWhoseCacheIsEmptiedWhenMemoryRunsOut) {
  static std::shared_ptr<Allocation> cache;
  static constexpr cuda::Framework kFramework{
      [](int) -> void* { return nullptr; },
      [](int, uint64_t) { return std::shared_ptr<void>(cache, cache->data() + 512); },
      [] { driver_controls().full = false; }};
  const TensorSet dirty = shaped({4096}, 1);
  cache = dirty.memory().spans()[0].owner;
  const cuda::Framework* before = cuda::work_with(&kFramework);
  const TensorSet scratch =
      TensorSet::allocate(shaped({100}).shared_layout(), Location::scratch(test_device()));
  EXPECT_EQ(scratch.memory().spans()[0].data, cache->data() + 512);
  EXPECT_TRUE(holds(scratch, 0));
  EXPECT_ERROR(test_device()->share(*scratch.memory().spans()[0].owner), ResourceError,
               "whole buffer");
  driver_controls().full = true;
  EXPECT_TRUE(holds(shaped({100}, 2), 2));
  cuda::work_with(before);
  cache = nullptr;
}

TEST_F(Adopted, MemoryFromCuMemCreateIsRegisteredOnceUntilItIsRemapped) {
  const auto memory = driver_controls().create_mappings(4, false);
  const auto start = reinterpret_cast<uintptr_t>(memory.get());
  const Region mappings{start + 2 * kMiB, 4 * kMiB};
  use({start + 3 * kMiB, 2 * kMiB});
  use({start + 3 * kMiB + 512, 2 * kMiB});
  driver_controls().replace_mapping(start);
  use({start + 3 * kMiB, 2 * kMiB});
  EXPECT_THAT(made_, ::testing::ElementsAre(mappings));

  driver_controls().replace_mapping(start + 4 * kMiB);
  use({start + 3 * kMiB, 2 * kMiB});
  EXPECT_THAT(made_, ::testing::ElementsAre(mappings, mappings));
  EXPECT_TRUE(eventually([&] { return use(mappings), live_ == 1; }));
}

TEST_F(CudaLayer, AHandleNeverGivesMemoryThatWasMappedAtItsAddressLater) {
  const TensorSet tensor = created(4 * kMiB, 1);
  const Allocation& buffer = *tensor.memory().spans()[0].owner;
  const std::string handle = test_device()->share(buffer);
  const int64_t live = driver_controls().live;
  EXPECT_TRUE(holds({tensor.shared_layout(), Memory(test_device()->open(handle, 4 * kMiB))}, 1));
  EXPECT_ERROR(test_device()->open(handle, 6 * kMiB), FormatError, "do not add up");
  driver_controls().replace_mapping(buffer.region().start + 2 * kMiB);
  EXPECT_ERROR(test_device()->open(handle, 4 * kMiB), ResourceError, "did not hand over");
  EXPECT_TRUE(eventually([&] { return driver_controls().live == live; }));
}

TEST_F(CudaLayer, OnlyAGpuThatSaysSoPinsAReadOnlyMapping) {
  const auto pages = Allocation::create(kMiB);
  driver_controls().can_pin_read_only = false;
  EXPECT_ERROR(test_device()->pin_read_only(pages->region()), ResourceError, "read-only mapping");
  driver_controls().can_pin_read_only = true;
  const auto pinned = test_device()->pin_read_only(pages->region());
  EXPECT_TRUE(test_device()->reaches(pages->region()));
}

// The toolkit's stub has every symbol of the real driver, and refuses to start.
TEST(CudaStub, EveryCallIsOneThatTheDriverExports) {
  if (std::string_view(TOWLINE_CUDA_STUB).empty()) {
    EXPECT_ERROR(cuda::device(0), ResourceError, "built without CUDA");
    return;
  }
  if (::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) != nullptr) {
    GTEST_SKIP() << "this process has loaded another CUDA driver";
  }
  if (::dlopen(TOWLINE_CUDA_STUB, RTLD_NOW) == nullptr) GTEST_SKIP() << "the toolkit has no stub";
  EXPECT_ERROR(cuda::device(0), ResourceError, "cannot use cuda:0: the driver does not start");
}

}  // namespace
}  // namespace towline::test
