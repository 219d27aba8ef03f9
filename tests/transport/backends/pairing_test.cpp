// These tests cover the choice of which port talks to which, from the two hosts' tables alone.

#include <arpa/inet.h>

#include <towline/transport/backends/verbs/pairing.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

using verbs::PortState;
using verbs::PortTable;
using Pairs = std::set<std::pair<uint32_t, uint32_t>>;

constexpr uint64_t k100Gbps = 12'500'000'000;

/// Makes a host of 400 Gb/s ports. An address is RoCE's, with its mask, and "ib" is InfiniBand.
PortTable host_with(const std::vector<std::string>& addresses, const std::string& board = "") {
  PortTable table;
  for (const std::string& address : addresses) {
    PortState& port = table.ports.emplace_back().value;
    port.bus_id = text(board, table.ports.size());
    port.rate = 4 * k100Gbps;
    port.partitions = {{0, 0xffff}};
    port.ethernet = address != "ib";
    if (!port.ethernet) continue;
    const size_t slash = address.find('/');
    port.gid.type = verbs::Gid::Type::kRoceV2;
    ::inet_pton(AF_INET6, ("::ffff:" + address.substr(0, slash)).c_str(), port.gid.address.data());
    port.prefix_bits = 96 + std::stoi(address.substr(slash + 1));
  }
  return table;
}

Pairs pair_up(const PortTable& local, const PortTable& remote, PortCosts here = {},
              PortCosts there = {}, uint32_t seed = 0) {
  here.resize(local.ports.size());
  there.resize(remote.ports.size());
  Pairs pairs;
  for (const PortPair& ports : choose_rails(list_candidates(local, remote, seed), here, there)) {
    pairs.emplace(ports.local, ports.remote);
  }
  return pairs;
}

TEST(PortPairing, IdenticalHostsPairLikeWithLikeWhateverIsDownOrMissing) {
  PortTable local = host_with({"ib", "10.1.0.1/24", "ib", "ib", "ib"});
  PortTable remote = host_with({"ib", "10.1.0.2/24", "ib", "ib", "ib"});
  EXPECT_EQ(pair_up(local, remote), (Pairs{{0, 0}, {1, 1}, {2, 2}, {3, 3}, {4, 4}}));
  remote.ports[0].value.problem = "down";
  EXPECT_EQ(pair_up(local, remote), (Pairs{{1, 1}, {2, 2}, {3, 3}, {4, 4}}));
  local.ports[3].value.problem = "down";
  EXPECT_EQ(pair_up(local, remote), (Pairs{{0, 3}, {1, 1}, {2, 2}, {4, 4}}));
  remote.ports.erase(remote.ports.begin());
  EXPECT_EQ(pair_up(local, remote), (Pairs{{0, 2}, {1, 0}, {2, 1}, {4, 3}}));
}

TEST(PortPairing, SubnetsGoBeforePositionsAndFollowTheMask) {
  EXPECT_EQ(
      pair_up(host_with({"10.0.0.1/24", "10.0.1.1/24"}), host_with({"10.0.1.2/24", "10.0.0.2/24"})),
      (Pairs{{0, 1}, {1, 0}}));
  EXPECT_EQ(pair_up(host_with({"10.0.0.254/16", "10.0.0.255/16", "10.0.1.0/16"}),
                    host_with({"10.0.1.1/16", "10.0.1.2/16", "10.0.1.3/16"})),
            (Pairs{{0, 0}, {1, 1}, {2, 2}}));
}

TEST(PortPairing, ListsOnBothSidesPairByTheirOrder) {
  PortTable local = host_with({"ib", "ib"});
  PortTable remote = local;
  std::swap(remote.ports[0], remote.ports[1]);
  remote.listed = true;
  EXPECT_EQ(pair_up(local, remote), (Pairs{{0, 1}, {1, 0}}));
  local.listed = true;
  EXPECT_EQ(pair_up(local, remote), (Pairs{{0, 0}, {1, 1}}));
}

TEST(PortPairing, SmallHostsSpreadOverALargeOneAndAFastPortTakesSeveralPartners) {
  PortTable large = host_with({"ib", "ib", "ib", "ib"}, "large");
  const PortTable small = host_with({"ib"}, "small");
  Pairs of_all_hosts;
  for (uint32_t seed = 0; seed < 4; ++seed) of_all_hosts.merge(pair_up(small, large, {}, {}, seed));
  const Pairs to_each_port{{0, 0}, {0, 1}, {0, 2}, {0, 3}};
  EXPECT_EQ(of_all_hosts, to_each_port);
  EXPECT_EQ(pair_up(small, large).size(), 1);
  for (auto& port : large.ports) port.value.rate = k100Gbps;
  EXPECT_EQ(pair_up(small, large), to_each_port);
}

TEST(PortPairing, BothEndsCountAndNeighboursShareTheLoadOfAPortThatIsDown) {
  PortTable local = host_with({"ib", "ib", "ib", "ib"});
  const PortTable remote = local;
  EXPECT_EQ(pair_up(local, remote, {0, 2, 2, 4}, {4, 4, 4, 0}), (Pairs{{0, 3}}));
  EXPECT_EQ(pair_up(local, remote, {2, 2, 4, 4}, {4, 4, 2, 2}), (Pairs{{0, 2}, {1, 3}}));
  EXPECT_EQ(pair_up(local, remote, {2, 0, 4, 4}, {2, 2, 4, 4}), (Pairs{{1, 1}}));
  EXPECT_EQ(pair_up(local, remote, {kUnreachable, 2, 4, 4}, {0, 2, 4, 4}), (Pairs{{1, 0}}));
  local.ports[0].value.problem = "down";
  EXPECT_EQ(pair_up(local, remote, {0, 2, 2, 4}, {0, 2, 2, 4}), (Pairs{{1, 0}, {2, 0}}));
}

TEST(PortPairing, ASlowPortThatIsNearDoesNotKeepTheBytesFromAFastOne) {
  PortTable host = host_with({"10.0.0.1/24", "ib"});
  host.ports[0].value.rate = k100Gbps / 4;
  EXPECT_EQ(pair_up(host, host, {2, 4}, {2, 4}), (Pairs{{0, 0}, {1, 1}}));
  EXPECT_EQ(pair_up(host, host, {4, 2}, {4, 2}), (Pairs{{1, 1}}));
}

TEST(PortPairing, PortsThatCannotTalkAreExplained) {
  PortTable local = host_with({"ib"});
  EXPECT_THAT(explain_no_candidates(local, host_with({"10.0.0.1/24"})),
              ::testing::HasSubstr("InfiniBand and the other's is RoCE"));
  local.ports[0].value.partitions = {{0, 0x7fff}, {1, 0x8002}};
  PortTable remote = host_with({"ib", "10.0.0.1/24"});
  remote.ports[0].value.partitions = {{0, 0x7fff}, {1, 0x8003}};
  EXPECT_EQ(pair_up(local, remote), Pairs{});
  EXPECT_THAT(explain_no_candidates(local, remote), ::testing::HasSubstr("share no partition"));
  remote.ports[0].value.partitions.push_back({2, 0x0002});
  EXPECT_EQ(shared_partition(local.ports[0].value, remote.ports[0].value), 2);
}

}  // namespace
}  // namespace towline::test
