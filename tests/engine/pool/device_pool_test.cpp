// These tests cover a pool's node and a GPU on one host, between which no CPU copies a byte.

#include <fcntl.h>
#include <sys/mman.h>

#include <towline/engine/pool/node.hpp>
#include <towline/engine/pool/pool.hpp>
#include <towline/storage/memory/sealed_file.hpp>

#include "support/backend_test.hpp"
#include "support/scratch_folder.hpp"

namespace towline::test {
namespace {

const std::vector<int64_t> kModelSizes{9'000'000, 5, 3'000'001, 70'000};

class PoolAndGpu : public DeviceTest {};

TEST_P(PoolAndGpu, EachNodeOfTheHostAdoptsItsShareAndAnyReaderGetsIt) {
  const PoolNode first(options_for("auto"));
  const PoolNode second(NodeOptions{.join = first.address()}, options_for("shm"));
  const Pool pool(first.address(), options_for("shm"));
  const auto progress = std::make_shared<Progress>();
  pool.publish("m", scattered(kModelSizes, 1), {.replicas = 2, .progress = progress});
  EXPECT_EQ(pool.agent().stats().bytes_written, 0) << "no byte crossed the link";
  EXPECT_GE(progress->done, 2 * 12'070'006);
  EXPECT_EQ(progress->done, progress->total);

  const auto version = pool.open("m");
  EXPECT_TRUE(holds(version->pull(), 1));
  EXPECT_TRUE(holds(version->map(), 1));
  for (int repeat = 0; repeat < 2; ++repeat) EXPECT_TRUE(holds(version->pull(test_location()), 1));
}

TEST_P(PoolAndGpu, AnAdoptedShareIsKeptThroughARestartAndServedOverTcp) {
  const ScratchFolder folder;
  const NodeOptions options{.data_dir = folder.path()};
  {
    const PoolNode node(options, options_for("auto"));
    const Pool pool(node.address(), options_for("shm"));
    pool.publish("m", scattered(kModelSizes, 1), {.durable = true});
    EXPECT_EQ(pool.agent().stats().bytes_written, 0);
    EXPECT_TRUE(holds(Pool(node.address(), options_for("tcp")).open("m")->pull(), 1));
  }
  const PoolNode node(options, options_for("shm"));
  EXPECT_TRUE(holds(Pool(node.address(), options_for("shm")).open("m")->pull(test_location()), 1));
}

ON_EVERY_DEVICE(PoolAndGpu);

class PoolAndSimulatedGpu : public SimulatedTest {
 protected:
  std::optional<PoolNode> node_{options_for("shm")};
  const Pool pool_{node_->address(), options_for("shm")};
};

TEST_F(PoolAndSimulatedGpu, APublishIsOneCopyThatWaitsForTheCurrentStream) {
  const TensorSet model = packed(kModelSizes);
  const TensorSet values = pinned_like(model, 1);
  device().default_stream().launch([] { std::this_thread::sleep_for(100ms); });
  queue_copy(device().default_stream(), values, model);
  const uint64_t copies = device().copies;
  pool_.publish("m", model);
  EXPECT_EQ(device().copies - copies, 1);
  EXPECT_TRUE(holds(pool_.open("m")->pull(), 1));
}

TEST_F(PoolAndSimulatedGpu, AfterTheFirstReadTheHostRunsAheadAndNothingIsPinnedAgain) {
  const VersionInfo info = pool_.publish("m", on_host(packed(kModelSizes, 1)));
  const auto version = pool_.open("m");
  const uint64_t pinned = device().pinned_read_only;
  const TensorSet slot = version->pull(test_location());
  const TensorSet seen = pinned_like(slot);
  fill(slot, 0);
  const uint64_t copies = device().copies;
  {
    HostStream& compute = device().default_stream();
    const StreamHold hold(compute);
    for (int pass = 0; pass < 5; ++pass) {
      version->read(slot, std::nullopt).wait_on(compute, 30s);
      queue_copy(compute, slot, seen);
    }
    EXPECT_TRUE(holds(seen, 0)) << "the device has done nothing yet";
  }
  device().default_stream().mark()->wait();
  EXPECT_TRUE(holds(seen, 1));
  EXPECT_EQ(device().copies - copies, 2 * 5);
  EXPECT_EQ(device().pinned_read_only - pinned, align_up(info.nbytes, page_size()));
  EXPECT_EQ(pool_.agent().stats().bytes_staged, 0);
}

TEST_F(PoolAndSimulatedGpu, AReadThatIsQueuedOutlastsItsNode) {
  pool_.publish("m", on_host(packed(kModelSizes, 1)));
  const auto version = pool_.open("m");
  const TensorSet slot = version->pull(test_location());
  fill(slot, 0);
  const StreamHold hold(device().default_stream());
  const Transfer queued = version->read(slot, std::nullopt);
  node_.reset();
  hold.release();
  queued.wait();
  EXPECT_TRUE(holds(slot, 1));
}

TEST_F(PoolAndSimulatedGpu, OnlyAFileThatNobodyCanChangeIsAdopted) {
  const Descriptor sealed =
      fill_and_seal(5000, device(), [](const auto& bytes) { bytes->data()[4999] = std::byte{7}; });
  const auto copy_of = [](const Descriptor& file) { return Descriptor(::dup(file.get())); };
  EXPECT_EQ(map_sealed_file(copy_of(sealed), 5000)->data()[4999], std::byte{7});
  EXPECT_ERROR(map_sealed_file(copy_of(sealed), 5001), FormatError, "not a sealed memory file");
  const Descriptor reopened(::open(text("/proc/self/fd/", sealed.get()).c_str(), O_RDWR));
  EXPECT_EQ(::mmap(nullptr, 5000, PROT_WRITE, MAP_SHARED, reopened.get(), 0), MAP_FAILED);

  const auto still_writable = Allocation::create(5000, Sharing::kShared);
  EXPECT_ERROR(map_sealed_file(copy_of(still_writable->file()), 5000), FormatError, "not a sealed");
}

}  // namespace
}  // namespace towline::test
