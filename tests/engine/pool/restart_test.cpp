// These tests check what nodes keep through restarts and losses: repair, drains, and the data
// folder.

#include <deque>
#include <future>

#include <towline/common/file.hpp>
#include <towline/engine/pool/node.hpp>
#include <towline/engine/pool/pool.hpp>

#include "support/ranks.hpp"
#include "support/relay.hpp"
#include "support/scratch_folder.hpp"

namespace towline::test {
namespace {

constexpr int64_t kVersionBytes = 2 * kMiB;

/// A node that can be started again at the same address, with the same folder.
struct RestartableNode {
  RestartableNode(AgentOptions agent, NodeOptions settings)
      : agent(std::move(agent)), settings(std::move(settings)) {
    this->agent.listen = listen_loopback().second;
    if (!this->settings.data_dir) this->settings.data_dir = folder.path();
    start();
  }

  void start() { node = std::make_unique<PoolNode>(settings, agent); }
  void crash() { node = nullptr; }
  void stop() {
    node->drain(10s);
    EXPECT_THAT(node->at_stake(), ::testing::IsEmpty());
    node = nullptr;
  }

  std::vector<std::filesystem::path> files() const {
    std::vector<std::filesystem::path> found;
    for (const std::string& name : list_folder(folder.path() / "shares"))
      found.push_back(folder.path() / "shares" / name);
    return found;
  }

  /// Flips a byte of the node's only share.
  void damage(int64_t offset) const {
    const std::filesystem::path path = files().at(0);
    std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
    const int64_t place =
        offset < 0 ? static_cast<int64_t>(std::filesystem::file_size(path)) + offset : offset;
    const int byte = file.seekg(place).get();
    file.seekp(place).put(static_cast<char>(~byte));
  }

  const ScratchFolder folder;
  AgentOptions agent;
  NodeOptions settings;
  std::unique_ptr<PoolNode> node;
};

class Restarts : public BackendTest {
 protected:
  AgentOptions brisk() const {
    AgentOptions brisk = options();
    if (!GetParam().starts_with("verbs")) brisk.peer_timeout = 2s;
    return brisk;
  }

  RestartableNode& add(NodeOptions settings = {}) {
    if (!nodes_.empty()) settings.join = nodes_[0].agent.listen;
    settings.capacity = settings.capacity.value_or(100 * kMiB);
    return nodes_.emplace_back(brisk(), std::move(settings));
  }

  Pool connect() const { return Pool(nodes_[0].agent.listen, brisk()); }
  static TensorSet model(uint64_t seed) { return packed({kVersionBytes - 512, 0, 300}, seed); }
  static bool has_copies(const Pool& pool, uint64_t count) {
    return eventually([&] {
      std::vector<VersionInfo> listed;
      return attempt([&] { listed = pool.list(); }).ok() && !listed.empty() &&
             std::ranges::all_of(
                 listed, [&](const VersionInfo& info) { return info.live_replicas == count; });
    });
  }
  static uint64_t held_by(const RestartableNode& node) {
    const NodeReport report = node.node->report();
    return report.used + report.reclaimable;
  }

  std::deque<RestartableNode> nodes_;
};

TEST_P(Restarts, AGracefulStopKeepsVersionsNumbersAndRemovals) {
  RestartableNode& only = add();
  const Pool pool = connect();
  for (const uint64_t seed : {1, 2, 3}) pool.publish("w", model(seed));
  pool.publish("empty", TensorSet(), {.durable = true});
  const auto removed = pool.open("w", 3);
  pool.remove("w", 3);
  only.node->drain({});
  only.crash();
  auto reading = std::async(std::launch::async, [&] { return removed->pull(); });
  only.start();
  EXPECT_TRUE(holds(reading.get(), 3)) << "a pinned reader waits for the node";
  EXPECT_EQ(connect().list().size(), 3);
  EXPECT_TRUE(holds(connect().open("w")->pull(), 2));
  EXPECT_EQ(connect().publish("w", model(4), {.keep = 1}).version, 4);
  pool.close();
  EXPECT_TRUE(eventually([&] { return only.files().size() == 1; })) << "only the empty one is left";
}

TEST_P(Restarts, ADrainHandsOverAndAPinnedReaderFollows) {
  add({.capacity = 0});
  RestartableNode& leaving = add({.data_dir = ""});
  const Pool pool = connect();
  pool.publish("w", model(1), {.spare_copy = false});
  const auto pinned = pool.open("w");
  pool.publish("w", model(2), {.keep = 1, .spare_copy = false});
  add({.data_dir = ""});
  ASSERT_TRUE(eventually([&] { return pool.nodes().size() == 3; }));
  leaving.stop();
  EXPECT_TRUE(holds(pinned->pull(), 1));
  EXPECT_TRUE(holds(pool.open("w")->pull(), 2));
}

TEST_P(Restarts, NodesThatAllStopAtOnceComeBackFromDisk) {
  for (int count = 0; count < 3; ++count) add();
  connect().publish("a", model(1));
  connect().publish("b", model(2), {.replicas = 2});
  on_threads(3, [&](int index) { nodes_[index].stop(); });
  for (RestartableNode& node : nodes_) node.start();
  EXPECT_TRUE(holds(connect().wait("a")->pull(), 1));
  EXPECT_TRUE(holds(connect().wait("b")->pull(), 2));
}

TEST_P(Restarts, DisksThatHoldOnlyTheReplicasAreEnoughForThat) {
  for (int count = 0; count < 2; ++count) add({.disk_capacity = 2 * kVersionBytes});
  for (const uint64_t seed : {1, 2, 3, 4}) connect().publish("w", model(seed));
  ASSERT_TRUE(has_copies(connect(), 2));
  // The second node leaves everything to the first, and writes its own part once the first is
  // leaving too.
  for (const int index : {1, 0, 1}) nodes_[index].node->drain({});
  for (const int index : {0, 1}) nodes_[index].stop();
  for (RestartableNode& node : nodes_) node.start();
  ASSERT_TRUE(has_copies(connect(), 2));
  for (const uint64_t seed : {1, 2, 3, 4})
    EXPECT_TRUE(holds(connect().open("w", seed)->pull(), seed));
}

TEST_P(Restarts, AStartInAnotherPoolUndoesNoRemoval) {
  add({.capacity = 0});
  RestartableNode& stray = add();
  for (const uint64_t seed : {1, 2, 3}) connect().publish("w", model(seed));
  stray.stop();
  connect().remove("w", 3);
  const std::string join = std::exchange(stray.settings.join, {});
  stray.start();
  stray.stop();
  stray.settings.join = join;
  stray.start();
  EXPECT_EQ(connect().list().size(), 2);
  EXPECT_TRUE(holds(connect().open("w", 2)->pull(), 2));
  EXPECT_TRUE(eventually([&] { return stray.files().size() == 2; }));
}

TEST_P(Restarts, ADatabaseThatHasLostItsLastWritesDropsNothing) {
  RestartableNode& first = add({.capacity = 0});
  RestartableNode& holder = add();
  const std::filesystem::path database = first.folder.path() / "directory.sqlite";
  connect().publish("w", model(1), {.durable = true});
  first.stop();
  std::filesystem::copy(database, first.folder.path() / "earlier");
  first.start();
  connect().wait("w");
  connect().publish("w", model(2), {.durable = true});
  holder.crash();
  first.crash();
  std::filesystem::rename(first.folder.path() / "earlier", database);
  first.settings.capacity = 100 * kMiB;
  first.start();
  EXPECT_EQ(connect().publish("w", model(3)).version, 2);
  holder.start();
  for (const uint64_t seed : {1, 2, 3}) EXPECT_TRUE(holds(connect().open("w", seed)->pull(), seed));
}

TEST_P(Restarts, ADraftThatIsSealedDuringADrainIsKeptOrRefused) {
  for (const bool has_folder : {true, false}) {
    nodes_.clear();
    RestartableNode& only = has_folder ? add() : add({.data_dir = ""});
    const Status outcome = attempt([&] {
      connect().publish("w", model(1).layout(), [&](const Pool::Write& write) {
        EXPECT_FALSE(only.node->drain({}));
        write(model(1));
      });
    });
    EXPECT_EQ(outcome.ok(), has_folder) << outcome.message();
    only.crash();
    only.start();
    if (has_folder) {
      EXPECT_TRUE(holds(connect().open("w")->pull(), 1));
    }
  }
}

TEST_P(Restarts, ANodeThatCanDoNeitherNamesWhatIsAtStake) {
  RestartableNode& only = add({.disk_capacity = 3 * kMiB});
  for (const uint64_t seed : {1, 2}) connect().publish("w", model(seed));
  only.node->drain({});
  EXPECT_THAT(only.node->at_stake(),
              ::testing::ElementsAre(::testing::Field(&VersionInfo::version, 1)));
}

TEST_P(Restarts, LostReplicasAreRestoredAgainAndAgain) {
  add({.capacity = 0});
  for (int count = 0; count < 3; ++count) add();
  const Pool pool = connect();
  pool.publish("twice", model(1), {.replicas = 2});
  pool.publish("default", model(2));
  const auto pinned = pool.open("default");
  for (const int victim : {1, 2, 3}) {
    ASSERT_TRUE(has_copies(pool, 2));
    nodes_[victim].crash();
    nodes_[victim].start();
  }
  EXPECT_TRUE(holds(pinned->pull(), 2));
  EXPECT_TRUE(holds(pool.open("twice")->pull(), 1));
}

TEST_P(Restarts, ASpareCopyGivesWay) {
  for (int count = 0; count < 2; ++count) add({.capacity = kVersionBytes});
  const Pool pool = connect();
  pool.publish("a", model(1));
  ASSERT_TRUE(has_copies(pool, 2));
  pool.publish("b", model(2));
  EXPECT_TRUE(holds(pool.open("a")->pull(), 1));
  EXPECT_TRUE(has_copies(pool, 1));
  pool.remove("a");
  EXPECT_TRUE(has_copies(pool, 2));
}

TEST_P(Restarts, ANodeThatJoinsTakesItsPart) {
  const RestartableNode& first = add();
  const Pool pool = connect();
  const uint64_t size = pool.publish("w", model(1), {.spare_copy = false}).nbytes;
  const auto pinned = pool.open("w");
  std::this_thread::sleep_for(2ms);  // Records count time in milliseconds.
  const RestartableNode& joiner = add();
  EXPECT_TRUE(eventually(
      [&] { return held_by(first) < size && held_by(first) + held_by(joiner) == size; }));
  EXPECT_NEAR(static_cast<double>(held_by(joiner)) / static_cast<double>(size), 0.5, 0.1);
  EXPECT_TRUE(holds(pinned->pull(), 1));
}

TEST_P(Restarts, DurableVersionsOutlastACrashAndNeedNoMemory) {
  RestartableNode& only = add({.capacity = 3 * kMiB, .disk_capacity = 40 * kMiB});
  const Pool pool = connect();
  const TensorSet large = scattered({20 * kMiB, 0, 77}, 3);
  for (const uint64_t seed : {1, 2}) pool.publish("w", model(seed), {.durable = true});
  pool.publish("large", large, {.checksum = true, .durable = true});
  pool.publish("plain", model(4));
  EXPECT_ERROR(pool.publish("large", large, {.durable = true}), ResourceError, "disks are full");
  for (int start = 0; start < 2; ++start) {
    for (const uint64_t seed : {1, 2}) EXPECT_TRUE(holds(connect().open("w", seed)->pull(), seed));
    EXPECT_TRUE(holds(connect().open("large")->pull(test_location()), 3));
    EXPECT_GT(only.node->report().served_from_disk, 20 * kMiB);
    only.crash();
    only.start();
  }
  for (const char* name : {"w", "large"}) connect().remove(name);
  EXPECT_TRUE(
      eventually([&] { return only.files().empty() && only.node->report().disk_used == 0; }));
}

TEST_P(Restarts, BadExtentsAreTakenFromEachOthersReplica) {
  for (int count = 0; count < 2; ++count) add({.capacity = 0, .disk_capacity = 10 * kMiB});
  connect().publish("w", model(1), {.replicas = 2, .durable = true});
  for (const int index : {0, 1}) {
    for (int64_t extent = 0; extent < 8; ++extent)
      nodes_[index].damage((4 * extent + 2 * index + 1) * 64 * 1024);
  }
  EXPECT_TRUE(holds(connect().open("w")->pull(), 1));
  for (RestartableNode& node : nodes_) node.crash();
  // The first node may have mended its file before the crash, so it gets one more bad extent.
  nodes_[0].damage(2 * 64 * 1024);
  for (RestartableNode& node : nodes_) {
    node.settings.capacity = 10 * kMiB;
    node.start();
  }
  ASSERT_TRUE(eventually([&] {
    return held_by(nodes_[0]) > 0 && nodes_[0].node->report().mended_extents > 0 &&
           nodes_[0].node->report().damaged_versions == 0;
  }));
  nodes_[1].crash();
  EXPECT_TRUE(holds(connect().open("w")->pull(), 1));
}

TEST_P(Restarts, ABadExtentWithNoReplicaIsRefusedAndABadHeaderIsNot) {
  RestartableNode& only = add();
  connect().publish("w", model(1), {.durable = true});
  only.crash();
  for (const int64_t offset : {0, 4096 + 20}) only.damage(offset);
  only.start();
  EXPECT_TRUE(holds(connect().open("w")->pull(), 1));
  only.crash();
  only.damage(kMiB);
  only.start();
  EXPECT_ERROR(connect().open("w")->pull(), ChecksumError, "fails its checksum");
  EXPECT_TRUE(has_copies(connect(), 0));
}

TEST_P(Restarts, ADrainReplacesAFileThatHasGoneBad) {
  RestartableNode& only = add();
  connect().publish("w", model(1), {.durable = true});
  only.damage(kMiB);
  only.stop();
  only.start();
  EXPECT_TRUE(holds(connect().open("w")->pull(), 1));
}

TEST_P(Restarts, ADamagedDirectoryIsRebuiltFromTheShares) {
  RestartableNode& only = add();
  for (const uint64_t seed : {1, 2, 3}) connect().publish("w", model(seed), {.keep = 2});
  only.stop();
  only.folder.put("directory.sqlite", std::string(5000, 'x'));
  only.start();
  EXPECT_EQ(connect().list().size(), 2);
  EXPECT_TRUE(holds(connect().open("w", 2)->pull(), 2));
  EXPECT_EQ(connect().publish("w", model(4)).version, 4);
}

TEST_P(Restarts, AFullPoolFirstDropsWhatKeepWould) {
  add({.capacity = 5 * kMiB});
  const Pool pool = connect();
  for (const uint64_t seed : {1, 2, 3}) pool.publish("w", model(seed), {.keep = 2});
  auto pinned = pool.open("w", 2);
  EXPECT_ERROR(pool.publish("w", model(4), {.keep = 2}), ResourceError, "the pool is full");
  pinned = nullptr;
  EXPECT_ERROR(pool.publish("w", model(4), {.keep = 1}), ResourceError, "the pool is full");
  EXPECT_ERROR(pool.publish("w", packed({4 * kMiB}), {.keep = 2}), ResourceError,
               "the pool is full");
  EXPECT_EQ(pool.list().size(), 2) << "nothing goes for a publish that cannot fit";
}

INSTANTIATE_TEST_SUITE_P(, Restarts, ::testing::Values("shm", "tcp"), name_of_backend);
INSTANTIATE_TEST_SUITE_P(OnDevice, Restarts, ::testing::Values("verbs_simulated"), name_of_backend);

TEST(DataFolders, OneThatIsInUseOrOfAnotherFormatIsRefused) {
  RestartableNode first(options_for("tcp"), {});
  const NodeOptions same{.data_dir = first.folder.path()};
  EXPECT_ERROR(PoolNode(same, options_for("tcp")), ResourceError, "is in use by another node");
  first.crash();
  first.folder.put("format", "towline data folder 2\n");
  EXPECT_ERROR(first.start(), MismatchError, "of version 2 and this Towline's is 1");
  first.folder.put("format", "something else");
  EXPECT_ERROR(first.start(), FormatError, "is not the `format` file");
}

}  // namespace
}  // namespace towline::test
