// These tests cover pools of several nodes: placement, failover, shards, mapping and fan-out.

#include <deque>

#include <towline/engine/pool/node.hpp>
#include <towline/engine/pool/pool.hpp>

#include "support/ranks.hpp"
#include "support/relay.hpp"

namespace towline::test {
namespace {

struct Cluster {
  Cluster(const AgentOptions& options, const std::vector<uint64_t>& capacities) {
    for (const uint64_t capacity : capacities) {
      nodes.push_back(
          std::make_unique<PoolNode>(options, capacity, nodes.empty() ? "" : address()));
    }
  }

  const std::string& address() const { return nodes.front()->address(); }

  std::vector<std::unique_ptr<PoolNode>> nodes;
};

class Clusters : public RanksTest {};

TEST_P(Clusters, ExtentsGoByCapacityAndSurviveALoss) {
  Cluster cluster(options(), {10 * kMiB, 20 * kMiB, 20 * kMiB});
  const Pool pool(cluster.address(), options());
  const TensorSet model = scattered({kMiB, 0, 7, 3 * kMiB / 2 - 256}, 1);
  pool.publish("w", model, {.replicas = 2});
  for (const NodeInfo& node : pool.nodes()) EXPECT_EQ(node.used, node.capacity / 10);
  const auto weights = pool.open("w");
  EXPECT_TRUE(holds(weights->pull(test_location()), 1));
  EXPECT_ERROR(pool.publish("w", model, {.replicas = 4}), ResourceError, "needs 4 nodes");

  cluster.nodes[1] = nullptr;
  fill(model, 0);
  weights->read(model, std::nullopt).wait();
  EXPECT_TRUE(holds(model, 1));
}

TEST_P(Clusters, ReadersServeEachOther) {
  auto cluster = std::make_unique<Cluster>(options(), std::vector{10 * kMiB});
  const TensorSet model = scattered({300'000, 7, 200'000}, 1);
  std::deque<Pool> readers;
  for (int reader = 0; reader < 3; ++reader)
    readers.emplace_back(cluster->address(), Agent(options()));
  readers[0].publish("w", model);
  on_threads(3, [&](int reader) {
    EXPECT_TRUE(holds(readers[reader].open("w")->fan_out(model.layout())->pull(), 1));
  });
}

ON_EVERY_BACKEND(Clusters);
ON_DEVICES(Clusters, "tcp_simulated");

/// A node that one client reaches by way of a relay.
struct RelayedNode {
  explicit RelayedNode(const std::string& pool) {
    AgentOptions options = options_for("tcp");
    options.listen = listen_loopback().second;
    relay = std::make_unique<Relay>(options.listen);
    options.advertise = relay->address();
    node = std::make_unique<PoolNode>(options, 100 * kMiB, pool);
  }

  std::unique_ptr<PoolNode> node;
  std::unique_ptr<Relay> relay;
};

TEST(Failover, ALostNodesReadsMoveToAReplicaInMidTransfer) {
  const PoolNode home(options_for("tcp"), 100 * kMiB);
  RelayedNode other(home.address());
  const Pool pool(home.address(), options_for("tcp"));
  pool.publish("w", packed({8 * kMiB}, 1), {.replicas = 2});
  const auto weights = pool.open("w");
  const TensorSet into = packed({8 * kMiB});

  other.relay->hold();
  const Transfer read = weights->read(into, std::nullopt);
  ASSERT_TRUE(eventually([&] { return other.relay->holds_data(); }));
  EXPECT_TRUE(eventually([&] { return pool.agent().stats().bytes_read >= 6 * kMiB; }))
      << "the quick node takes over";
  EXPECT_FALSE(read.done());
  other.relay = nullptr;
  read.wait();
  EXPECT_TRUE(holds(into, 1));
}

TEST(Failover, ACancelledOrGatedReadLeavesTheMemoryAlone) {
  const Cluster cluster(options_for("tcp"), {kMiB, kMiB});
  const Pool pool(cluster.address(), options_for("tcp"));
  pool.publish("w", packed({500'000}, 1));
  const auto weights = pool.open("w");
  const TensorSet into = packed({500'000});
  const Event never;
  const Transfer cancelled = weights->read(into, never);
  cancelled.cancel();
  EXPECT_EQ(cancelled.outcome().code(), Code::kCancelled);
  const Transfer failed = weights->read(into, never);
  never.set({Code::kTimeout, "too late"});
  EXPECT_ERROR(failed.wait(), TimeoutError, "its `after` failed: too late");
  const Transfer closed = weights->read(into, Event());
  pool.close();
  EXPECT_ERROR(closed.wait(), CancelledError, "the pool was closed");
  EXPECT_TRUE(holds(into, 0));
}

TEST(FanOut, ALaterReaderNeedsNoNodeAndOneWhoseForerunnersWentNeedsNoReader) {
  Cluster cluster(options_for("tcp"), {0, 10 * kMiB});
  const TensorSet model = packed({kMiB}, 1);
  const auto reader = [&] { return Pool(cluster.address(), Agent(options_for("tcp"))); };
  const std::array readers{reader(), reader(), reader(), reader()};
  readers[0].publish("w", model);
  std::vector<std::shared_ptr<const Weights>> weights;
  weights.reserve(readers.size());
  for (const Pool& pool : readers) weights.push_back(pool.open("w"));
  const auto arrives = [&](int index) {
    return holds(weights[index]->fan_out(model.layout())->pull(), 1);
  };
  EXPECT_TRUE(arrives(0));
  readers[0].agent().close();
  EXPECT_TRUE(arrives(1));
  cluster.nodes[1] = nullptr;
  EXPECT_TRUE(arrives(2));
  readers[2].agent().close();
  EXPECT_TRUE(arrives(3));

  const Pool deaf(cluster.address(), options_for("tcp"));
  deaf.publish("none", TensorSet());
  EXPECT_ERROR(deaf.open("none")->fan_out(Layout()), InvalidArgumentError, "does not listen");
}

TEST(Mapping, OneCopyIsGatheredAndAWriteStaysInItsProcess) {
  const Cluster cluster(options_for("shm"), {10 * kMiB, 10 * kMiB});
  const Pool pool(cluster.address(), options_for("shm"));
  pool.publish("w", packed({2 * kMiB}, 1), {.spare_copy = false});
  std::array<TensorSet, 3> mapped;
  on_threads(3, [&](int index) {
    mapped.at(index) = Pool(cluster.address(), options_for("shm")).open("w")->map();
  });
  EXPECT_EQ(pool.nodes()[0].used + pool.nodes()[1].used, 4 * kMiB);
  fill(mapped[0], 2);
  EXPECT_TRUE(holds(pool.open("w")->map(), 1));
  EXPECT_ERROR(Pool(cluster.address(), options_for("tcp")).open("w")->map(), Error, "tcp");
  pool.remove("w");
  EXPECT_TRUE(eventually([&] { return pool.nodes()[0].used + pool.nodes()[1].used == 0; }));
  EXPECT_TRUE(holds(mapped[1], 1));
}

TEST(Plans, AreKeptForLaterVersionsOfTheSameLayout) {
  const PoolNode node(options_for("tcp"));
  const Pool pool(node.address(), options_for("tcp"));
  const auto plan_for = [&](const TensorSet& published, int64_t rank) {
    pool.publish("w", published);
    return pool.open("w")->plan(shaped({4, 2}).shared_layout(),
                                {{"t0", {{{"t0", {Excerpt::Split{1, rank, 4}}}}}}});
  };
  const auto first = plan_for(shaped({4, 8}), 0);
  EXPECT_EQ(plan_for(shaped({4, 8}, 1), 0), first);
  EXPECT_EQ(plan_for(shaped({4, 8}), 1)->runs()[0].source, 2);
  EXPECT_EQ(plan_for(shaped({4, 7}), 1)->runs()[0].source_stride, 7);
}

TEST(Drafts, OneWithATensorWrittenTwiceAndOneNeverIsNotPublished) {
  const PoolNode node(options_for("tcp"));
  const Pool pool(node.address(), options_for("tcp"));
  const auto write_all = [](const Pool::Write& write) {
    write(packed({256}));
    write(packed({256, 256}));
  };
  EXPECT_ERROR(pool.publish("w", packed({256, 256, 256}).layout(), write_all), InvalidArgumentError,
               "'t2' was never written");
  EXPECT_EQ(pool.nodes()[0].used, 0);
}

class Publishers : public RanksTest {};

TEST_P(Publishers, MakeAVersionOnlyWhenTheirShardsCoverIt) {
  const Cluster cluster(options(), {kMiB, kMiB});
  on_ranks(3, [&](const Group& group) {
    const Pool pool(cluster.address(), options());
    const auto publish = [&](const Dims& firsts, const Dims& counts) {
      const int64_t first = firsts[group.rank()];
      const TensorSet mine =
          counting(counts[group.rank()], static_cast<int32_t>(first), test_location());
      return pool.publish("w", mine, {{"t0", {{first}, {50'000}}}}, group, {.replicas = 2});
    };
    EXPECT_ERROR(publish({0, 100, 300}, {100, 100, 49'700}), Error,
                 "tensor 't0': the shards hold 49900 of");
    EXPECT_ERROR(publish({0, 100, 150}, {100, 100, 49'850}), Error,
                 "two shards hold the element at [150]");
    EXPECT_ERROR(publish({0, 100, 200}, {100, 100, 49'801}), Error, "does not lie within [50000]");
    EXPECT_THAT(pool.list(), ::testing::IsEmpty());
    EXPECT_EQ(publish({30'001, 50'000, 0}, {19'999, 0, 30'001}).version, 1);
    const uint64_t written = pool.agent().stats().bytes_written;
    EXPECT_EQ(publish({0, 0, 0}, {50'000, 50'000, 50'000}).version, 2);
    EXPECT_EQ(pool.agent().stats().bytes_written - written, group.rank() == 0 ? 400'000 : 0);
    for (const uint64_t version : {1, 2}) {
      EXPECT_TRUE(std::ranges::equal(numbers(pool.open("w", version)->pull()),
                                     numbers(counting(50'000, 0, {}))));
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, Publishers, ::testing::Values("tcp", "verbs"), name_of_backend);
ON_DEVICES(Publishers, "shm_simulated");

}  // namespace
}  // namespace towline::test
