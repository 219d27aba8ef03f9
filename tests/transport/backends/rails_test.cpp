// These tests cover striping and failover, on the guest's two rails.

#include <net/ethernet.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <netinet/udp.h>
#include <netpacket/packet.h>

#include <filesystem>
#include <fstream>
#include <set>

#include "support/backend_test.hpp"

namespace towline::test {
namespace {

using ::testing::HasSubstr;

uint64_t bytes_on(int rail) {
  uint64_t count = 0;
  std::ifstream(text("/sys/class/net/rail", rail, "/statistics/rx_bytes")) >> count;
  return count;
}

/// An owner and a peer with both rails up. `auto` would take `shm`, so that is kept from working.
struct TwoRails {
  static constexpr int64_t kSize = 48 * kMiB;

  explicit TwoRails(const AgentOptions& options)
      : owner(without_shm([&] { return Agent(options); })),
        initiator(options),
        grant(owner.expose("w", remote, true)),
        peer(initiator.connect(owner.address())) {
    EXPECT_TRUE(eventually([&] { return all_up(); }));
  }

  bool all_up() const {
    return std::ranges::count(peer.rails(), std::string(), &RailStatus::problem) == 2;
  }

  /// Starts a transfer that is checked end to end, and returns when it is well under way.
  Transfer start(bool write, uint64_t seed) const {
    fill(write ? local : remote, seed);
    const uint64_t before = bytes_on(0) + bytes_on(1);
    const Transfer transfer = write ? peer.write("w", local, {.checksum = true})
                                    : peer.read("w", local, {.checksum = true});
    EXPECT_TRUE(eventually([&] { return bytes_on(0) + bytes_on(1) > before + 4 * kMiB; }));
    return transfer;
  }

  /// Returns the share of a read that rail 0 carries.
  double first_rails_share() const {
    const std::array before{bytes_on(0), bytes_on(1)};
    peer.read("w", local).wait();
    const auto first = static_cast<double>(bytes_on(0) - before[0]);
    return first / (first + static_cast<double>(bytes_on(1) - before[1]));
  }

  TensorSet remote = shaped({kSize}, 1);
  TensorSet local = shaped({kSize});
  Agent owner;
  Agent initiator;
  Grant grant;
  Peer peer;
};

class RailsOnly : public ::testing::Test {
 protected:
  void SetUp() override {
    REQUIRE_BACKEND("verbs");
    options_.rail_timeout = 3s;
  }

  void TearDown() override {
    if (IsSkipped()) return;
    for (const int rail : {0, 1}) {
      plug_rail(rail, true);
      const auto is_active = [&] {
        return std::ifstream(text("/sys/class/infiniband/rxe", rail, "/ports/1/state")).get() ==
               '4';
      };
      EXPECT_TRUE(eventually(is_active));
    }
  }

  AgentOptions options_ = options_for("verbs");
};

TEST_F(RailsOnly, EachCarriesWhatItCanDrain) {
  options_.rail_timeout = 60s;
  const TwoRails pair(options_);
  EXPECT_NEAR(pair.first_rails_share(), 0.5, 0.25);
  shape_rail(0, "rate 8mbit limit 10000");
  const double share = pair.first_rails_share();
  shape_rail(0, "");
  EXPECT_GT(share, 0.01);
  EXPECT_LT(share, 0.25);
  EXPECT_TRUE(holds(pair.local, 1));
}

TEST_F(RailsOnly, OneCutInMidTransferIsMadeUpForAndRejoins) {
  const TwoRails pair(options_);
  for (const int rail : {0, 1}) {
    const Transfer transfer = pair.start(rail == 1, 2 + rail);
    plug_rail(rail, false);
    ASSERT_FALSE(transfer.done());
    transfer.wait();
    EXPECT_TRUE(holds(pair.local, 2 + rail) && holds(pair.remote, 2 + rail));
    EXPECT_EQ(pair.initiator.stats().rails_lost, rail + 1);
    EXPECT_THAT(pair.peer.route(), HasSubstr(text("down: rxe", rail)));

    plug_rail(rail, true);
    EXPECT_TRUE(eventually([&] { return pair.all_up(); }));
    EXPECT_EQ(pair.initiator.stats().rails_rejoined, rail + 1);
  }
  EXPECT_NEAR(pair.first_rails_share(), 0.5, 0.25);
}

TEST_F(RailsOnly, ADeadRailsPacketsCannotLandAfterTheBytesThatWereResent) {
  const TwoRails pair(options_);
  const TensorSet stale = shaped({TwoRails::kSize}, 2);
  pair.peer.write("w", stale, {.remote_rows = Dims{0}, .local_rows = Dims{0}}).wait();
  shape_rail(0, "delay 12s limit 10000");
  const auto arrival = Clock::now() + 13s;
  const uint64_t before = bytes_on(0);
  const Status outcome = pair.peer.write("w", stale).outcome();
  fill(pair.remote, 9);
  const bool in_time = bytes_on(0) == before;
  std::this_thread::sleep_until(arrival);
  EXPECT_TRUE(eventually([&] { return bytes_on(0) > before + 64 * kKiB; }));
  shape_rail(0, "");
  EXPECT_EQ(outcome.message(), "");
  EXPECT_TRUE(holds(pair.remote, 9));
  if (!in_time)
    GTEST_SKIP() << "the packets came before the write had ended, and so showed nothing";
}

TEST_F(RailsOnly, WithNoneLeftAutoGoesOnOverTcpUntilOneIsBack) {
  options_.backend = "auto";
  const TwoRails pair(options_);
  ASSERT_EQ(pair.peer.backend(), "verbs");
  const Transfer write = pair.start(true, 2);
  ::testing::internal::CaptureStderr();
  for (const int rail : {0, 1}) plug_rail(rail, false);
  const Status outcome = write.outcome();
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("over tcp, "));
  EXPECT_EQ(outcome.message(), "");
  EXPECT_TRUE(holds(pair.remote, 2));
  EXPECT_EQ(pair.peer.backend(), "tcp");
  EXPECT_THAT(pair.peer.route(), HasSubstr("(verbs is down: RDMA failed on rxe"));

  const TensorSet small = shaped({1000});
  const Grant opened_meanwhile = pair.owner.expose("small", shaped({1000}, 3));
  pair.peer.read("small", small).wait();
  EXPECT_TRUE(holds(small, 3));

  plug_rail(1, true);
  EXPECT_TRUE(eventually([&] { return pair.peer.backend() == "verbs"; }));
  const uint64_t requests = pair.initiator.stats().work_requests;
  fill(small, 0);
  pair.peer.read("small", small).wait();
  EXPECT_TRUE(holds(small, 3));
  EXPECT_EQ(pair.initiator.stats().work_requests, requests + 1);
}

TEST_F(RailsOnly, WithNoneLeftAGpusMemoryGoesOnThroughThePinnedRings) {
  options_.backend = "auto";
  use_memory("gpudirect").check();
  const TwoRails pair(options_);
  use_memory("").check();
  const Transfer write = pair.start(true, 2);
  for (const int rail : {0, 1}) plug_rail(rail, false);
  EXPECT_EQ(write.outcome().message(), "");
  EXPECT_TRUE(holds(pair.remote, 2));
  EXPECT_THAT(pair.peer.route(), HasSubstr("a pinned ring (the NICs are down) there"));
  EXPECT_EQ(pair.initiator.stats().bytes_staged, TwoRails::kSize);
}

TEST_F(RailsOnly, WithNoneLeftVerbsWaitsAWhileForOneAndThenFails) {
  options_.peer_timeout = 4s;
  const TwoRails pair(options_);
  const Transfer survivor = pair.start(false, 2);
  for (const int rail : {0, 1}) plug_rail(rail, false);
  EXPECT_TRUE(eventually([&] { return pair.initiator.stats().rails_lost == 2; }));
  plug_rail(0, true);
  survivor.wait();
  EXPECT_TRUE(holds(pair.local, 2));

  const Transfer doomed = pair.start(false, 3);
  plug_rail(0, false);
  EXPECT_ERROR(doomed.wait(), ConnectionError, "RDMA failed on rxe0");
  EXPECT_FALSE(pair.peer.connected());
}

/// Gives a rail's interface another address in place of its own. The new one comes first, since an
/// interface without any loses its route, and a queue pair made then would bypass the fabric.
void readdress_rail(int rail, const std::string& from, const std::string& to) {
  run_in_guest(text("/sbin/ip address add ", to, "/24 dev rail", rail));
  run_in_guest(text("/sbin/ip address del ", from, "/24 dev rail", rail));
}

TEST_F(RailsOnly, ARailWhoseAddressChangesRejoinsUnderItsNewGidInMidTransfer) {
  options_.rail_timeout = 60s;  // Only the port's events can end the rail in time.
  const TwoRails pair(options_);
  // The rails are slowed down, so that the transfer outlasts the changes.
  for (const int rail : {0, 1}) shape_rail(rail, "rate 8mbit limit 10000");
  const Transfer transfer = pair.start(false, 2);
  for (const auto& [from, to] : {std::pair("10.0.0.1", "10.0.0.7"), {"10.0.0.7", "10.0.0.1"}}) {
    const uint64_t rejoined = pair.initiator.stats().rails_rejoined;
    readdress_rail(0, from, to);
    EXPECT_TRUE(eventually([&] { return pair.initiator.stats().rails_rejoined > rejoined; }));
    const RailStatus rail = pair.peer.rails().at(0);
    EXPECT_THAT(rail.details, HasSubstr(text(to, ") to GID ")));
    EXPECT_TRUE(eventually([&] { return pair.peer.rails().at(0).bytes > rail.bytes; }));
  }
  for (const int rail : {0, 1}) shape_rail(rail, "");
  transfer.wait();
  EXPECT_TRUE(holds(pair.local, 2));
}

/// Returns the classes in the IP headers of the RoCE packets that arrive on rail 0 during `action`.
std::set<int> classes_on_the_wire(const std::function<void()>& action) {
  const Descriptor capture(::socket(AF_PACKET, SOCK_DGRAM | SOCK_NONBLOCK, 0));
  sockaddr_ll rail{};
  rail.sll_family = AF_PACKET;
  rail.sll_protocol = htons(ETH_P_ALL);
  rail.sll_ifindex = static_cast<int>(::if_nametoindex("rail0"));
  EXPECT_EQ(::bind(capture.get(), reinterpret_cast<sockaddr*>(&rail), sizeof rail), 0);
  action();
  std::set<int> classes;
  struct {
    iphdr ip;
    udphdr udp;
  } packet{};
  while (::recv(capture.get(), &packet, sizeof packet, 0) == sizeof packet) {
    const bool is_udp = packet.ip.version == 4 && packet.ip.protocol == IPPROTO_UDP;
    if (is_udp && ntohs(packet.udp.dest) == 4791) classes.insert(packet.ip.tos);
  }
  return classes;
}

TEST_F(RailsOnly, PacketsCarryTheTrafficClassThatWasSet) {
  options_.nic = "rxe0";
  const auto classes = [&](int of_owner, int of_initiator) {
    options_.traffic_class = of_owner;
    const Agent owner(options_);
    const Grant grant = owner.expose("w", shaped({5000}, 1), true);
    options_.traffic_class = of_initiator;
    const Peer peer = Agent(options_).connect(owner.address());
    return classes_on_the_wire([&] {
      peer.read("w", shaped({5000})).wait();
      peer.write("w", shaped({5000}, 2)).wait();
    });
  };
  EXPECT_EQ(classes(-1, -1), std::set{106});
  EXPECT_EQ(classes(162, 162), std::set{162});
  EXPECT_EQ(classes(0, 42), (std::set{0, 42})) << "each side marks its own packets";
}

TEST_F(RailsOnly, MemoryGoesByItsNearRailAndByAFarOneIfThatDies) {
  // This is a recorded machine of two NUMA nodes, with its NICs under the guest's names. All of the
  // guest's memory is on node 0.
  std::stringstream recording;
  recording << std::ifstream(TOWLINE_TOPOLOGIES "/supermicro-x9drg.xml").rdbuf();
  std::string renamed = recording.str();
  options_.rail_timeout = 60s;  // A slow rail would shed its load to the far one.
  renamed.replace(renamed.find("\"sda\""), 5, "\"rxe1\"");
  renamed.replace(renamed.find("\"mlx5_0\""), 8, "\"rxe0\"");
  const auto file = std::filesystem::temp_directory_path() / "two-nodes.xml";
  std::ofstream(file) << renamed;
  ::setenv("HWLOC_XMLFILE", file.c_str(), 1);
  ::setenv("HWLOC_THISSYSTEM", "1", 1);
  const TwoRails pair(options_);
  ::unsetenv("HWLOC_XMLFILE");
  ::unsetenv("HWLOC_THISSYSTEM");

  EXPECT_LT(pair.first_rails_share(), 0.01);
  EXPECT_EQ(pair.initiator.stats().registrations, 1);
  const Transfer read = pair.start(false, 2);
  plug_rail(1, false);
  read.wait();
  EXPECT_TRUE(holds(pair.local, 2));
  EXPECT_EQ(pair.initiator.stats().registrations, 2);
}

}  // namespace
}  // namespace towline::test
