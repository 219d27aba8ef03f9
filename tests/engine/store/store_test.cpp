#include <towline/common/wait.hpp>
#include <towline/engine/pool/node.hpp>
#include <towline/engine/pool/pool.hpp>
#include <towline/engine/store/slab_allocator.hpp>
#include <towline/engine/store/store.hpp>

#include "support/backend_test.hpp"
#include "support/data_hold.hpp"
#include "support/dice.hpp"

namespace towline::test {
namespace {

class Stores : public BackendTest {
 protected:
  /// Returns options with one rail, since each rail warms up when it is first used.
  static AgentOptions options() {
    AgentOptions one = BackendTest::options();
    if (uses_nic()) one.nic = "rxe0";
    return one;
  }

  /// Returns the values' names: "t0", "t1" and so on.
  static std::vector<std::string> keys_of(const TensorSet& values) {
    std::vector<std::string> keys;
    for (const Layout::Entry& entry : values.layout().entries()) keys.push_back(entry.name);
    return keys;
  }

  static void put(const Store& store, const TensorSet& values) {
    store.put(values, std::vector<uint8_t>(values.layout().entries().size(), 7));
  }

  /// Gets the values, and names each by its key so that `holds` can check them.
  static TensorSet get(const Store& store, const std::vector<std::string>& keys) {
    const StoreBatch batch = store.get(keys, keys.size());
    EXPECT_EQ(batch.tags, std::vector<uint8_t>(keys.size(), 7));
    std::vector<Layout::Entry> entries = batch.values.layout().entries();
    for (size_t index = 0; index < keys.size(); ++index) entries[index].name = keys[index];
    return {std::make_shared<Layout>(std::move(entries)), batch.values.memory()};
  }
};

TEST_P(Stores, ValuesAreReplacedAndErasedInMemoryThatStaysRegistered) {
  const PoolNode first(options(), 8 * kMiB);
  const PoolNode second(options(), 8 * kMiB, first.address());
  const Agent agent(options());
  const Store store(agent, "s", {first.address(), second.address()});
  const Store other(agent, "s", {second.address(), first.address()});
  const auto registrations = [&] {
    return agent.stats().registrations + first.stats().registrations + second.stats().registrations;
  };
  uint64_t warm = 0;
  // The rounds put far more in all than the nodes have room for.
  for (int64_t round = 1; round <= (in_guest() ? 4 : 40); ++round) {
    const TensorSet values = scattered({600'000 + round, 0, 7, 300'000 - round, 4096, 1}, round);
    put(store, values);
    EXPECT_TRUE(holds(get(other, keys_of(values)), round));
    if (round == 1) warm = registrations();
  }
  EXPECT_EQ(registrations(), warm);
  EXPECT_EQ(warm > 0, agent.connect(first.address()).registers_memory());

  const TensorSet kept = get(store, {"t3", "t0"});
  other.erase({"t0", "never put"});
  EXPECT_ERROR(store.get({"t3", "t0"}), NotFoundError, "no value for 't0'");
  put(store, scattered({600'000, 5, 5, 300'000}, 99));
  EXPECT_TRUE(holds(get(store, {"t3"}), 99));
  EXPECT_TRUE(holds(kept, in_guest() ? 4 : 40));
  EXPECT_ERROR(Store(agent, "another", {first.address()}).get({"t3"}), NotFoundError, "no value");
}

TEST_P(Stores, AFullNodeRefusesAndTheLastClientFreesIt) {
  const PoolNode node(options(), 2 * kMiB);
  const Pool pool(node.address(), options());
  const Store store(pool.agent(), "s", {node.address()});
  put(store, scattered({1'500'000}, 1));
  EXPECT_ERROR(put(store, scattered({100, 1'000'000}, 2)), ResourceError, "the pool is full");
  EXPECT_TRUE(holds(get(store, {"t0"}), 1));
  store.erase({"t0"});
  put(store, scattered({2 * kMiB}, 3));

  // Memory that the store keeps for reuse is given up to other stores, and to versions.
  store.erase({"t0"});
  const Store other(pool.agent(), "another", {node.address()});
  put(other, scattered({kMiB}, 4));
  other.erase({"t0"});
  pool.publish("w", scattered({kMiB}, 5));
  pool.remove("w");
  put(store, scattered({100}, 6));
  EXPECT_GT(pool.nodes()[0].used, 0);
  store.close();
  EXPECT_TRUE(eventually([&] { return pool.nodes()[0].used == 0; }));
}

TEST_P(Stores, AReaderThatRacesWritersGetsEachValueWhole) {
  const PoolNode node(options(), 4 * kMiB);
  const Store store(Agent(options()), "s", {node.address()});
  const std::array values{scattered({500'000}, 1), scattered({500'000}, 2)};
  put(store, values[0]);
  const auto write = [&](const std::stop_token& stop, size_t index) {
    const Store own(Agent(options()), "s", {node.address()});
    while (!stop.stop_requested()) put(own, values.at(index));
  };
  const std::array writers{std::jthread(write, 0), std::jthread(write, 1)};
  for (int round = 0; round < repeats(200); ++round) {
    const TensorSet seen = get(store, {"t0"});
    ASSERT_TRUE(holds(seen, 1) || holds(seen, 2));
  }
}

ON_EVERY_BACKEND(Stores);

class HeldStores : public Stores {};

TEST_P(HeldStores, AWriterThatHangsUpMidwayDamagesNothing) {
  const PoolNode node(DataHold::holdable(options()), 2 * kMiB);
  const Store store(Agent(DataHold::holdable(options())), "s", {node.address()});
  put(store, scattered({100}, 1));
  DataHold data(backend(), node.address());
  const Agent agent(DataHold::holdable(options()));
  const Store doomed(agent, "s", {data.address()});
  data.hold();
  auto putting = std::async(std::launch::async, [&] { put(doomed, scattered({1'500'000}, 2)); });
  EXPECT_EQ(putting.wait_for(200ms), std::future_status::timeout);
  agent.close();
  EXPECT_THROW(putting.get(), Error);
  EXPECT_TRUE(holds(get(store, {"t0"}), 1));

  EXPECT_TRUE(
      eventually([&] { return attempt([&] { put(store, scattered({1'500'000}, 3)); }).ok(); }));
  data.release();
  std::this_thread::sleep_for(200ms);
  EXPECT_TRUE(holds(get(store, {"t0"}), 3));
}

TEST_P(HeldStores, AnInterruptedPutGivesItsRoomBack) {
  const PoolNode node(DataHold::holdable(options()), 64 * kMiB);
  DataHold data(backend(), node.address());
  const Store store(Agent(DataHold::holdable(options())), "s", {data.address()});
  const TensorSet large = scattered({60 * kMiB}, 2);
  put(store, scattered({100}, 1));
  data.hold();
  {
    const std::jthread releaser([&] {
      std::this_thread::sleep_for(500ms);
      data.release();
    });
    const InterruptScope control_c([] { throw CancelledError("interrupted"); });
    EXPECT_ERROR(put(store, large), CancelledError, "interrupted");
  }
  put(store, large);
  EXPECT_TRUE(holds(get(store, {"t0"}), 2));
}

INSTANTIATE_TEST_SUITE_P(, HeldStores, ::testing::Values("tcp"), name_of_backend);

class SlabAllocators : public ::testing::Test, protected Dice {};

TEST_F(SlabAllocators, BlocksNeverOverlapAndFreeOnesAreJoined) {
  std::vector<std::weak_ptr<pooling::Slab>> slabs;
  pooling::SlabAllocator allocator([&](uint64_t least) {
    auto slab = std::make_shared<pooling::Slab>();
    slab->memory = Memory(Allocation::create(std::max(least, kMiB)));
    slabs.push_back(slab);
    return slab;
  });
  std::vector<std::shared_ptr<const pooling::SlabBlock>> blocks(40);
  for (int round = 0; round < 2000; ++round) {
    const uint64_t size = below(10'000);
    const auto taken = allocator.allocate(size);
    ASSERT_GE(taken->region.size, size);
    ASSERT_TRUE(taken->slab->memory.holds(taken->region));
    for (const auto& other : blocks) ASSERT_FALSE(other && other->region.overlaps(taken->region));
    blocks[below(40)] = taken;
  }
  blocks.clear();
  allocator.allocate(kMiB);
  ASSERT_EQ(slabs.size(), 1);
  allocator.allocate(2 * kMiB);
  EXPECT_TRUE(slabs[0].expired());
}

}  // namespace
}  // namespace towline::test
