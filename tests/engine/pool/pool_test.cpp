#include <atomic>
#include <utility>

#include <towline/engine/pool/node.hpp>
#include <towline/engine/pool/pool.hpp>

#include "support/backend_test.hpp"

namespace towline::test {
namespace {

using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::IsEmpty;

class Pools : public BackendTest {
 protected:
  static TensorSet model(uint64_t seed) { return scattered({100'000, 0, 7, 300'000}, seed); }
};

TEST_P(Pools, VersionsAreCopiesThatCountFromOne) {
  const PoolNode node(options());
  const Pool pool(node.address(), options());
  const TensorSet tensors = model(1);
  const VersionInfo first = pool.publish("policy", tensors);
  fill(tensors, 2);
  const VersionInfo second = pool.publish("policy", tensors);
  EXPECT_EQ(first, (VersionInfo{"policy", 1, 4, 400'352}));
  EXPECT_THAT(pool.list(), ElementsAre(first, second));
  EXPECT_TRUE(holds(pool.open("policy")->pull(), 2));
  EXPECT_TRUE(holds(pool.open("policy", 1)->pull(), 1));
  EXPECT_ERROR(pool.open("polcy"), NotFoundError, "no 'polcy' (it has 'policy')");
  EXPECT_ERROR(pool.open("policy", 3), NotFoundError, "the newest is 2");

  EXPECT_THAT(pool.remove("policy"), ElementsAre(first, second));
  EXPECT_EQ(pool.publish("policy", tensors).version, 3) << "a number is never used twice";
}

TEST_P(Pools, AVersionIsWholeOrAbsent) {
  const PoolNode node(options());
  const Pool reader(node.address(), options());
  reader.publish("policy", model(1));
  std::atomic<bool> finished = false;
  const std::jthread publisher([&] {
    const Pool pool(node.address(), options());
    for (uint64_t seed = 2; seed <= 20; ++seed) pool.publish("policy", model(seed));
    finished = true;
  });
  do {
    const auto weights = reader.open("policy");
    EXPECT_TRUE(holds(weights->pull(), weights->info().version));
  } while (!finished);
}

TEST_P(Pools, APublisherThatGoesLeavesNothing) {
  const PoolNode node(options(), 500'000);
  const Pool pool(node.address(), options());
  const Pool publisher(node.address(), options());
  const auto write_all = [&](const Pool::Write& write) {
    write(model(1));
    EXPECT_THAT(pool.list(), IsEmpty());
    EXPECT_ERROR(pool.publish("next", model(1)), ResourceError, "the pool is full: 'next' needs");
    publisher.peer().close();
    EXPECT_TRUE(eventually([&] { return attempt([&] { pool.publish("next", model(1)); }).ok(); }));
  };
  EXPECT_ERROR(publisher.publish("half", model(1).layout(), write_all), ConnectionError,
               "publish it again");
  EXPECT_THAT(pool.list(), ElementsAre(Field(&VersionInfo::name, "next")));
}

TEST_P(Pools, APinnedVersionOutlivesItsRemoval) {
  const PoolNode node(options(), 500'000);
  const Pool pool(node.address(), options());
  pool.publish("policy", model(1));
  auto weights = pool.open("policy");
  pool.remove("policy", 1);
  EXPECT_THAT(pool.list(), IsEmpty());
  EXPECT_TRUE(holds(weights->pull(), 1));
  EXPECT_ERROR(pool.publish("policy", model(2)), ResourceError, "full");
  {
    const Event gate;
    const TensorSet local = model(0);
    const Transfer read = std::exchange(weights, nullptr)->read(local, gate);
    EXPECT_THAT(pool.list(), IsEmpty());
    gate.set();
    read.wait();
    EXPECT_TRUE(holds(local, 1));
  }
  EXPECT_EQ(pool.publish("policy", model(2)).version, 2);
}

TEST_P(Pools, AClientReconnectsButNeverMistakesAnotherNodesVersion) {
  auto node = std::make_unique<PoolNode>(options());
  AgentOptions hasty = options();
  hasty.peer_timeout = 2s;  // A read waits this long for a node that may be restarting.
  AgentOptions same_port = options();
  same_port.listen = node->address();
  node->adopt("policy", packed({1000}, 1));
  const Pool pool(node->address(), hasty);
  const auto weights = pool.open("policy");
  pool.peer().close();
  EXPECT_TRUE(holds(weights->pull(), 1));

  const Peer old = pool.peer();
  node = nullptr;
  ASSERT_TRUE(eventually([&] { return !old.connected(); }));
  EXPECT_ERROR(weights->pull(), ConnectionError, "cannot connect to " + same_port.listen);
  node = std::make_unique<PoolNode>(same_port);
  node->adopt("policy", packed({1000}, 2));
  EXPECT_ERROR(weights->pull(), NotFoundError, "the node restarted");
  EXPECT_TRUE(holds(pool.open("policy")->pull(), 2));
}

TEST(PoolNumbering, AClientRemembersEveryNamesNumberThroughARestart) {
  AgentOptions options = options_for("tcp");
  auto node = std::make_unique<PoolNode>(options);
  const Pool pool(node->address(), options);
  const TensorSet tensors = packed({8}, 1);
  pool.publish("policy", tensors);
  for (int other = 0; other < 70; ++other) pool.publish(text("adapter", other), tensors);

  const Peer old = pool.peer();
  options.listen = node->address();
  node = nullptr;
  ASSERT_TRUE(eventually([&] { return !old.connected(); }));
  node = std::make_unique<PoolNode>(options);
  EXPECT_EQ(pool.publish("policy", tensors).version, 2);
}

TEST_P(Pools, APlainAgentIsNotAPool) {
  const Agent agent(options());
  EXPECT_ERROR(Pool(agent.address(), options()).list(), NotFoundError, "serves no 'pool'");
}

ON_EVERY_BACKEND(Pools);
ON_DEVICES(Pools, "shm_simulated");

}  // namespace
}  // namespace towline::test
