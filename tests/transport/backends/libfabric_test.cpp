// These tests run the backend libfabric on the installed library, over sockets.

#include <arpa/inet.h>
#include <sys/socket.h>

#include <towline/transport/backends/libfabric/wire.hpp>

#include "support/backend_test.hpp"
#include "support/hex.hpp"
#include "support/private_interfaces.hpp"
#include "support/relay.hpp"
#include "support/signal_handlers.hpp"

namespace towline::test {
namespace {

using ::testing::UnorderedElementsAre;

AgentOptions libfabric_on(std::string nic) {
  AgentOptions options = options_for("libfabric");
  options.nic = std::move(nic);
  return options;
}

/// Lists the address of each network socket that listens. It expects none to use IPv6.
std::vector<sockaddr_in> listeners() {
  std::vector<sockaddr_in> found;
  for (const int number : open_descriptors()) {
    int listens = 0;
    sockaddr_in bound{};
    socklen_t size = sizeof listens;
    ::getsockopt(number, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size);
    size = sizeof bound;
    if (listens != 0) ::getsockname(number, reinterpret_cast<sockaddr*>(&bound), &size);
    EXPECT_NE(bound.sin_family, AF_INET6);
    if (bound.sin_family == AF_INET) found.push_back(bound);
  }
  return found;
}

std::vector<std::string> listening_addresses() {
  std::vector<std::string> found;
  for (const sockaddr_in& bound : listeners()) found.emplace_back(::inet_ntoa(bound.sin_addr));
  return found;
}

TEST(Libfabric, ListensOnlyOnLoopbackUnlessAnInterfaceIsNamed) {
  const Agent owner(libfabric_on(""));
  const Peer peer = Agent(libfabric_on("")).connect(owner.address());
  if (peer.route().find(", efa") != std::string::npos) GTEST_SKIP() << "this host has EFA";
  EXPECT_THAT(peer.route(), ::testing::EndsWith(" on lo"));
  EXPECT_EQ(listening_addresses(), std::vector<std::string>(4, "127.0.0.1"))
      << "the agents' own, and their endpoints'";
}

TEST(Libfabric, SpreadsOverTheInterfacesThatAreNamed) {
  const Status tried = on_private_interfaces([] {
    const Agent owner(libfabric_on("rail0,rail1"));
    const TensorSet remote = shaped({8 * kMiB}, 1);
    const TensorSet local = shaped({8 * kMiB});
    const Grant grant = owner.expose("w", remote, true);
    const Peer peer = Agent(libfabric_on("rail0,rail1")).connect(owner.address());
    EXPECT_THAT(listening_addresses(), UnorderedElementsAre("127.0.0.1", "127.0.0.1", "10.9.0.1",
                                                            "10.9.0.1", "10.9.1.1", "10.9.1.1"));
    peer.read("w", local).wait();
    EXPECT_TRUE(holds(local, 1));
    fill(local, 2);
    peer.write("w", local).wait();
    EXPECT_TRUE(holds(remote, 2));
    std::vector<std::string> rails;
    for (const RailStatus& rail : peer.rails()) {
      rails.push_back(text(rail.local_port, '>', rail.remote_port, ' ', rail.bytes / kMiB));
    }
    EXPECT_THAT(rails, UnorderedElementsAre("rail0>rail0 8", "rail1>rail1 8"));
  });
  if (!tried.ok()) GTEST_SKIP() << tried.message();
}

TEST(Libfabric, AConnectionThatHasNotGreetedEndsWithItsEndpoint) {
  const Agent owner(libfabric_on("lo"));
  const Agent initiator(libfabric_on("lo"));
  const Grant grant = owner.expose("w", shaped({kMiB}, 1));
  const Peer bystander = initiator.connect(owner.address());
  bystander.read("w", shaped({kMiB})).wait();
  const size_t descriptors = open_descriptors().size();
  const std::vector<sockaddr_in> before = listeners();
  const Peer peer = initiator.connect(owner.address());
  // These connections are as a peer leaves them that freezes just after it has dialled.
  std::vector<Descriptor> silent;
  for (const sockaddr_in& bound : listeners()) {
    if (std::ranges::count(before, bound.sin_port, &sockaddr_in::sin_port) > 0) continue;
    silent.push_back(connect_loopback(text("127.0.0.1:", ntohs(bound.sin_port))));
  }
  ASSERT_EQ(silent.size(), 2);
  peer.read("w", shaped({kMiB})).wait();
  peer.close();
  for (const Descriptor& socket : silent) {
    char byte = 0;
    EXPECT_TRUE(eventually([&] { return ::recv(socket.get(), &byte, 1, MSG_DONTWAIT) == 0; }));
  }
  silent.clear();
  EXPECT_TRUE(eventually([&] { return open_descriptors().size() == descriptors; }));
  const TensorSet local = shaped({kMiB});
  bystander.read("w", local).wait();
  EXPECT_TRUE(holds(local, 1));
}

TEST(Libfabric, LeavesTheSignalHandlersAlone) {
  // The test needs a new process, which has not loaded libfabric.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto load = [] {
    const auto before = signal_handlers();
    const Agent owner(libfabric_on("lo"));
    Agent(libfabric_on("lo")).connect(owner.address());
    std::_Exit(signal_handlers() == before ? 0 : 1);
  };
  EXPECT_EXIT(load(), ::testing::ExitedWithCode(0), "");
}

TEST(Libfabric, NeverRunsOnTheLayerThatCrashesWhenAPeerHangsUp) {
  // The test needs a new process, in which libfabric has not read its settings.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto start = [] {
    ::setenv("FI_OFI_RXM_ENABLE_PASSTHRU", "0", 1);
    const Status status = attempt([] {
      const Agent owner(libfabric_on("lo"));
      std::cerr << Agent(libfabric_on("lo")).connect(owner.address()).route();
    });
    std::cerr << status.message();
    std::_Exit(0);
  };
  EXPECT_EXIT(start(), ::testing::ExitedWithCode(0),
              "needs FI_OFI_RXM_ENABLE_PASSTHRU=1|, tcp on lo");
}

TEST(Libfabric, NamesADeviceThatIsNotThere) {
  EXPECT_ERROR(Agent(libfabric_on("lo,rdmap9s0")), ResourceError, "has 'lo,rdmap9s0' (it offers ");
}

TEST(Libfabric, MessagesKeepTheirBytes) {
  expect_encoding(libfabric::FabricOffer{.fabric = "efa", .addresses = {"ab"}},
                  "0300000000000000 656661 0100000000000000 0200000000000000 6162");
  expect_encoding(libfabric::FabricAnswer{{{"lo", 7, "ab", {1, 2, 3}}}},
                  "0100000000000000 0200000000000000 6c6f 0700000000000000 0200000000000000 6162"
                  "0100000000000000 0200000000000000 0300000000000000");
  expect_encoding(libfabric::FabricKeys{{{2, {0, 4}}}, {{{KeyWindow{1, 2, 3}}}, {}}},
                  "0100000000000000 0200000000000000 0200000000000000 0004 0200000000000000"
                  "1800000000000000 0100000000000000 0200000000000000 0300000000000000"
                  "0000000000000000");
}

TEST(Libfabric, KeysThatCannotServeTheGrantAreRefused) {
  const auto import = [](std::vector<Zone> zones, size_t ports) {
    return libfabric::FabricGrantKeys({std::move(zones), {{{KeyWindow{1, 8, 3}}}, {}}}, 8, ports);
  };
  EXPECT_EQ(import({{8, {0, 4}}}, 2).windows.at(0).at(5).address, 6);
  EXPECT_ERROR(import({{8, {4, 0}}}, 2), FormatError, "do not cover");
  EXPECT_ERROR(import({{8, {0}}}, 1), FormatError, "damaged");
  EXPECT_ERROR(import({{8, {0}}}, 2), FormatError, "damaged");
  EXPECT_ERROR(import({{7, {0, 4}}}, 2), FormatError, "damaged");
  EXPECT_ERROR(import({{9, {0, 4}}, {8, {0, 4}}}, 2), FormatError, "damaged");
  EXPECT_ERROR(import({}, 2), FormatError, "damaged");
}

}  // namespace
}  // namespace towline::test
