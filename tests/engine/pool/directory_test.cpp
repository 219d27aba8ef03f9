// These tests check the same promises on the embedded directory and on a real etcd.

#include <future>

#include <towline/common/system.hpp>
#include <towline/engine/pool/directory/listings.hpp>
#include <towline/engine/pool/directory/pool_address.hpp>
#include <towline/engine/pool/node.hpp>
#include <towline/engine/pool/pool.hpp>
#include <towline/engine/pool/protocol/requests.hpp>
#include <towline/transport/reader_token.hpp>

#include "support/etcd.hpp"
#include "support/ranks.hpp"

namespace towline::test {
namespace {

/// While it lives, the program's streams write 1234 as "1 2 3 4".
class GroupedDigits {
 public:
  GroupedDigits() = default;
  GroupedDigits(const GroupedDigits&) = delete;
  GroupedDigits& operator=(const GroupedDigits&) = delete;
  ~GroupedDigits() { std::locale::global(before_); }

 private:
  struct Spaced : std::numpunct<char> {
    char do_thousands_sep() const override { return ' '; }
    std::string do_grouping() const override { return "\1"; }
  };

  const std::locale before_ = std::locale::global({std::locale(), new Spaced});
};

class Directories : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "etcd") {
      if (!EtcdServer::is_installed() && environment("TOWLINE_TEST_STRICT").empty())
        GTEST_SKIP() << "etcd is not installed";
      etcd_ = std::make_unique<EtcdServer>();
      address_ = "etcd://" + etcd_->address();
    } else {
      home_ = std::make_unique<PoolNode>(options(), 0);
      address_ = home_->address();
    }
    for (auto& node : nodes_) node = std::make_unique<PoolNode>(options(), 1'000'000, address_);
  }

  static AgentOptions options() {
    AgentOptions options = options_for("tcp");
    options.peer_timeout = 4s;
    return options;
  }

  static TensorSet model(uint64_t seed) { return packed({100'000, 200'000}, seed); }
  Pool connect() const { return Pool(address_, options()); }

  void stop_directory() { etcd_ ? etcd_->kill() : home_.reset(); }

  /// Starts a directory that has no keys.
  void start_directory() {
    AgentOptions same_port = options();
    same_port.listen = address_;
    if (etcd_) {
      etcd_->start(false);
    } else {
      home_ = std::make_unique<PoolNode>(same_port, 0);
    }
  }

  static std::vector<uint64_t> numbers_in(const Pool& pool) {
    std::vector<uint64_t> numbers;
    for (const VersionInfo& info : pool.list()) numbers.push_back(info.version);
    return numbers;
  }

  static uint64_t used(const Pool& pool) {
    uint64_t total = 0;
    for (const NodeInfo& node : pool.nodes()) total += node.used;
    return total;
  }

  std::unique_ptr<EtcdServer> etcd_;
  std::unique_ptr<PoolNode> home_;
  std::string address_;
  std::array<std::unique_ptr<PoolNode>, 2> nodes_;
};

using Numbers = std::vector<uint64_t>;

TEST_P(Directories, RetentionSparesWhatIsPinned) {
  const Pool pool = connect();
  const Pool reader = connect();
  const uint64_t size = pool.publish("a/b%", model(1), {.spare_copy = false}).nbytes;
  const auto pinned = reader.open("a/b%");
  for (uint64_t seed = 2; seed <= 9; ++seed)
    pool.publish("a/b%", model(seed), {.keep = 2, .spare_copy = false});
  EXPECT_EQ(numbers_in(pool), (Numbers{8, 9}));
  EXPECT_ERROR(pool.open("a"), NotFoundError, "no 'a' (it has 'a/b%')");
  EXPECT_EQ(used(pool), 3 * size);
  EXPECT_TRUE(holds(pinned->pull(), 1));
  reader.close();
  EXPECT_EQ(used(pool), 2 * size);
  EXPECT_ERROR(pinned->pull(), CancelledError, "the pool was closed");
}

TEST_P(Directories, PublishersThatRaceGetANumberEach) {
  std::array<std::array<uint64_t, 3>, 3> numbers{};
  on_threads(3, [&](int index) {
    const Pool pool = connect();
    for (uint64_t& number : numbers.at(index))
      number = pool.publish("w", packed({1000}, index + 1)).version;
  });
  const Pool pool = connect();
  EXPECT_EQ(numbers_in(pool), (Numbers{1, 2, 3, 4, 5, 6, 7, 8, 9}));
  for (size_t index = 0; index < 3; ++index) {
    for (const uint64_t number : numbers.at(index))
      EXPECT_TRUE(holds(pool.open("w", number)->pull(), index + 1));
  }
}

TEST_P(Directories, AWorkerWaitsForTheNextVersion) {
  const Pool pool = connect();
  EXPECT_ERROR(pool.wait("w", 0, 50ms), TimeoutError, "no version of 'w' came within");
  pool.publish("w", model(1));
  EXPECT_EQ(pool.wait("w")->info().version, 1);
  auto next = std::async(std::launch::async, [&] { return connect().wait("w", 1, 60s); });
  pool.publish("other", model(3));
  EXPECT_EQ(next.wait_for(100ms), std::future_status::timeout);
  pool.publish("w", model(2));
  EXPECT_TRUE(holds(next.get()->pull(), 2));

  next = std::async(std::launch::async, [&] { return pool.wait("w", 2); });
  EXPECT_EQ(next.wait_for(100ms), std::future_status::timeout);
  pool.close();
  EXPECT_ERROR(next.get(), CancelledError, "the pool was closed");
}

TEST_P(Directories, WithoutItAWaitEndsAndFanOutReadsFromTheNodes) {
  AgentOptions hasty = options();
  hasty.peer_timeout = 500ms;
  connect().publish("w", model(1));
  const Pool pool(address_, Agent(hasty));
  const Pool reader(address_, Agent(options()));
  const auto weights = reader.open("w");
  stop_directory();
  EXPECT_TRUE(holds(weights->fan_out(weights->layout())->pull(), 1));
  EXPECT_ERROR(pool.wait("w", 1), ConnectionError, "127.0.0.1");
}

TEST_P(Directories, ALostNodeLeavesVersionsShortOfReplicas) {
  const Pool pool = connect();
  pool.publish("once", model(1), {.spare_copy = false});
  pool.publish("twice", model(2), {.replicas = 2});
  nodes_[0] = nullptr;
  const std::vector<VersionInfo> listed = pool.list();
  ASSERT_EQ(listed.size(), 2);
  EXPECT_EQ(listed[0].live_replicas, 0);
  EXPECT_EQ(std::pair(listed[1].live_replicas, listed[1].replicas),
            (std::pair<uint64_t, uint64_t>(1, 2)));
  EXPECT_ERROR(pool.open("once")->pull(), ConnectionError, "cannot read version 1 of 'once'");
  EXPECT_TRUE(holds(pool.open("twice")->pull(), 2));
  EXPECT_TRUE(holds(pool.open("once", pool.publish("once", model(3)).version)->pull(), 3));
}

TEST_P(Directories, AfterItLosesItsKeysTheNodesAnnounceWhatTheyHold) {
  const Pool pool = connect();
  for (uint64_t seed = 1; seed <= 3; ++seed) pool.publish("w", model(seed));
  const auto removed = pool.open("w", 2);
  pool.remove("w", 2);
  pool.nodes();  // This call lets the nodes hear of the change.
  auto next =
      std::async(std::launch::async, [waiter = connect()] { return waiter.wait("w", 3, 100s); });

  stop_directory();
  EXPECT_THROW(pool.list(), ConnectionError);
  EXPECT_TRUE(holds(removed->pull(), 2)) << "reads need no directory";
  start_directory();
  ASSERT_TRUE(eventually([&] {
    Numbers listed;
    return attempt([&] { listed = numbers_in(pool); }).ok() && listed == Numbers{1, 3} &&
           pool.nodes().size() >= (etcd_ ? 2 : 3);
  }));
  EXPECT_TRUE(holds(pool.open("w", 1)->pull(), 1));
  EXPECT_TRUE(holds(removed->pull(), 2));
  EXPECT_EQ(connect().publish("w", model(4)).version, 4);
  EXPECT_TRUE(holds(next.get()->pull(), 4));
}

/// Uses the directory as a node that holds nothing would.
struct BareNode {
  BareNode(const std::string& pool, const AgentOptions& options)
      : address(pool),
        peers(Agent(options), address.home()),
        directory(address.open(peers), options) {}

  /// Returns the record of a version that an earlier directory had.
  static pooling::VersionRecord old_version(const std::string& name, uint64_t number) {
    pooling::VersionRecord made = pooling::VersionRecord::draft(name, Layout(), "", 1);
    made.info.version = number;
    made.published = 1;
    made.epoch = pooling::Epoch{2};
    return made;
  }
  bool announce(const pooling::VersionRecord& record) { return listings.announce(record); }

  const pooling::PoolAddress address;
  pooling::PeerCache peers;
  pooling::Directory directory;
  pooling::Listings listings{directory, {}};
};

TEST_P(Directories, AnAnnouncementDoesNotUndoARemoval) {
  BareNode late(address_, options());
  const pooling::VersionRecord old = BareNode::old_version("w", 7);
  EXPECT_TRUE(late.announce(old));
  late.directory.remove("w", 0);
  EXPECT_FALSE(late.announce(old));
  EXPECT_THAT(late.directory.list(), ::testing::IsEmpty());
  EXPECT_EQ(connect().publish("w", model(1)).version, 8);

  const pooling::VersionRecord removed = BareNode::old_version("x", 3);
  EXPECT_TRUE(late.announce(removed));
  late.listings.retract(removed);
  EXPECT_FALSE(late.announce(removed));
  EXPECT_EQ(numbers_in(connect()), Numbers{8});
}

TEST_P(Directories, WhatWasPublishedBeforeAnAnnouncementMovesAboveIt) {
  const Pool pool = connect();
  for (const uint64_t seed : {1, 2}) pool.publish("w", model(seed));
  BareNode late(address_, options());
  for (const uint64_t number : {1, 7, 2})
    EXPECT_TRUE(late.announce(BareNode::old_version("w", number)));
  EXPECT_EQ(numbers_in(pool), (Numbers{1, 2, 7, 8, 9}));
  pool.nodes();  // The nodes sweep now, and must free nothing.
  EXPECT_TRUE(holds(pool.open("w", 8)->pull(), 1));
  EXPECT_TRUE(holds(pool.open("w")->pull(), 2));
  EXPECT_EQ(connect().publish("w", model(3)).version, 10);
}

TEST_P(Directories, OneThatGoesBackToABackupGetsTheLaterVersionsAgain) {
  const Pool pool = connect();
  pool.publish("w", model(1));
  const BareNode admin(address_, options());
  pooling::KeyStore& store = admin.directory.store();
  const std::string history = store.read({{"history/"}}).ranges[0][0].value;
  for (const uint64_t seed : {2, 3}) pool.publish("w", model(seed), {.replicas = 2});
  pooling::keys::Transaction backup;
  const auto versions = store.read({{"versions/"}}).ranges[0];
  for (const auto& item : versions) {
    if (!item.key.ends_with('1'))
      backup.unlist(item, pooling::VersionRecord::parse(item.value).epoch);
  }
  ASSERT_TRUE(backup.put("history/w/", history).write(store));
  ASSERT_TRUE(eventually([&] { return numbers_in(pool) == Numbers{1, 2, 3}; }));
  EXPECT_TRUE(holds(pool.wait("w", 2)->pull(), 3));

  pool.remove("w", 1);
  pool.nodes();  // The nodes sweep now, and must not announce the version.
  EXPECT_EQ(numbers_in(pool), (Numbers{2, 3}));
}

TEST_P(Directories, ManyVersionsGoAtOnce) {
  const Pool pool = connect();
  for (int count = 0; count < 100; ++count) pool.publish(count % 2 == 0 ? "a" : "b", packed({8}));
  EXPECT_EQ(pool.remove("a").size(), 50);
  pool.publish("b", packed({8}), {.keep = 2});
  EXPECT_EQ(numbers_in(pool), (Numbers{50, 51}));
  pool.remove("b", 51);
  EXPECT_EQ(pool.open("b")->info().version, 50);
}

TEST_P(Directories, TheReadersTokenOnlyReads) {
  const Pool pool = connect();
  pool.publish("w", model(1));
  AgentOptions reading = options();
  reading.token = reader_token(options());
  const Pool reader(address_, Agent(reading));
  const auto weights = reader.wait("w");
  EXPECT_TRUE(holds(weights->fan_out(weights->layout())->pull(), 1));
  EXPECT_EQ(pool.status("w")[0].pins, 1);
  EXPECT_ERROR(reader.publish("w", model(2)), AccessError, "the readers' token cannot publish");
  EXPECT_ERROR(reader.remove("w"), AccessError, "cannot remove a version");
  EXPECT_ERROR(PoolNode(reading, 1000, address_), AccessError, "cannot run a node");

  // The nodes refuse too, whatever the client does.
  const Peer node = Agent(reading).connect(nodes_[0]->address());
  EXPECT_ERROR(pooling::kNodeApi.call(node, pooling::SealShareRequest()), AccessError,
               "cannot change what a node holds");
  EXPECT_ERROR(node.call("pool-store", ""), AccessError, "cannot use 'pool-store'");
  if (!etcd_) {
    EXPECT_ERROR(BareNode(address_, reading).directory.remove("w", 1), AccessError,
                 "cannot change the pool's directory");
  }
  const Agent plain(options());
  EXPECT_THROW(Agent(reading).connect(plain.address()), Error);
  EXPECT_EQ(numbers_in(pool), Numbers{1});
}

TEST_P(Directories, OneOfAnotherFormatIsRefusedBeforeAnythingIsWritten) {
  const pooling::PoolAddress address(address_);
  pooling::PeerCache peers(Agent(options()), address.home());
  const auto store = address.open(peers);
  store->write({}, {{.key = "epoch", .value = std::string(9, pooling::kFormat + 1)}});
  const auto revision = store->read({{"epoch"}}).revision;

  const std::string both =
      text("of version ", pooling::kFormat + 1, " and this side's is ", int{pooling::kFormat});
  EXPECT_ERROR(PoolNode(options(), 1'000'000, address_), MismatchError, both);
  EXPECT_ERROR(connect(), MismatchError, both);
  EXPECT_EQ(store->read({{"epoch"}}).revision, revision);
}

TEST_P(Directories, ARecordOfFormatTwoStillOpens) {
  const Pool pool = connect();
  pool.publish("w", model(1), {.spare_copy = false});
  const pooling::PoolAddress address(address_);
  pooling::PeerCache peers(Agent(options()), address.home());
  const auto store = address.open(peers);
  const pooling::KeyStore::Item item = store->read({{"versions/"}}).ranges[0][0];
  const pooling::VersionRecord record = pooling::VersionRecord::parse(item.value);
  std::string old =
      encode(uint8_t{2}, record.info.name, uint64_t{1}, uint64_t{2}, record.info.nbytes,
             uint64_t{1}, record.content, record.layout_digest, record.extent_size);
  for (const auto& share : record.shares) {
    old += encode(share.node, share.address, uint64_t{share.arc.count});
  }
  store->write({}, {{.key = item.key, .value = old}});

  EXPECT_THAT(pool.list(), ::testing::ElementsAre(record.info));
  EXPECT_EQ(pool.status("w")[0].published, std::nullopt);
  EXPECT_TRUE(holds(connect().open("w")->pull(), 1));
  EXPECT_THAT(pool.open("w")->files(), ::testing::IsEmpty());
  EXPECT_EQ(pool.publish("w", model(2)).version, 2);
}

TEST_P(Directories, StatusCountsThePinsOfEachVersion) {
  const Pool pool = connect();
  const auto before = std::chrono::system_clock::now() - 1ms;
  for (const uint64_t seed : {1, 2}) pool.publish("w", model(seed));
  auto first = pool.open("w", 1);
  const auto other = connect().open("w", 1);
  const std::vector<VersionStatus> versions = pool.status("w");
  ASSERT_EQ(versions.size(), 2);
  EXPECT_EQ(versions[0].pins, 2);
  EXPECT_EQ(versions[1].pins, 0);
  EXPECT_GE(versions[0].published, before);
  EXPECT_LE(versions[1].published, std::chrono::system_clock::now());
  first = nullptr;
  EXPECT_EQ(pool.status("w")[0].pins, 1);
  EXPECT_ERROR(pool.status("x"), NotFoundError, "the pool has no 'x'");
}

TEST_P(Directories, TheProgramsLocaleChangesNoAddressOrKey) {
  EXPECT_EQ(connect().publish("w", model(1)).version, 1);
  const GroupedDigits locale;
  const PoolNode joined(options(), 1'000'000, address_);
  const Pool pool = connect();
  EXPECT_EQ(pool.nodes().size(), etcd_ ? 3 : 4);
  EXPECT_EQ(pool.publish("w", model(2)).version, 2);
  EXPECT_EQ(pool.remove("w", 1).size(), 1);
}

INSTANTIATE_TEST_SUITE_P(, Directories, ::testing::Values("embedded", "etcd"), name_of_backend);

TEST(PoolAddresses, AWrongOneIsNamed) {
  const AgentOptions options = options_for("tcp");
  EXPECT_ERROR(Pool("http://127.0.0.1:1", options), InvalidArgumentError, "not a pool's address");
  EXPECT_ERROR(Pool("etcd:///folder", options), InvalidArgumentError, "names no host");
  const PoolNode node(options);
  EXPECT_ERROR(Pool("etcd://" + node.address(), options), ConnectionError,
               "cannot reach etcd at " + node.address());
}

TEST(PoolRecords, AnotherFormatOrDamageIsRefused) {
  pooling::VersionRecord record =
      pooling::VersionRecord::draft("w", packed({200'000}).layout(), "", 2);
  record.shares = {{{}, "a:1", {0, 4}, true}, {{}, "b:1", {3, 4}}};
  std::string bytes = record.serialize();
  EXPECT_EQ(pooling::VersionRecord::parse(bytes).serialize(), bytes);
  bytes[0] = 6;
  EXPECT_ERROR(pooling::VersionRecord::parse(bytes), MismatchError,
               "version 5 and the other's is 6 (run the same Towline");
  record.shares[1].arc.count = 5;
  EXPECT_ERROR(pooling::VersionRecord::parse(record.serialize()), FormatError, "damaged");
}

}  // namespace
}  // namespace towline::test
