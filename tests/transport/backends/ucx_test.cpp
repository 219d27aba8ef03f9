// These tests check what the ucx backend must leave alone.

#include <netinet/in.h>
#include <sys/socket.h>

#include <filesystem>

#include "support/backend_test.hpp"
#include "support/private_interfaces.hpp"
#include "support/signal_handlers.hpp"

namespace towline::test {
namespace {

/// Counts the sockets that listen. It expects all of them to be on loopback, and no RDMA device to
/// be open.
int count_listeners() {
  int listeners = 0;
  for (const int number : open_descriptors()) {
    std::error_code gone;
    const std::string target = std::filesystem::read_symlink(text("/proc/self/fd/", number), gone);
    EXPECT_THAT(target, ::testing::Not(::testing::HasSubstr("infiniband")));
    sockaddr_in bound{};
    socklen_t size = sizeof bound;
    if (::getsockname(number, reinterpret_cast<sockaddr*>(&bound), &size) != 0) continue;
    EXPECT_NE(bound.sin_family, AF_INET6);
    if (bound.sin_family != AF_INET) continue;
    EXPECT_EQ(ntohl(bound.sin_addr.s_addr), INADDR_LOOPBACK);
    int listens = 0;
    size = sizeof listens;
    ::getsockopt(number, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size);
    listeners += listens;
  }
  return listeners;
}

TEST(UcxAnywhere, OpensNoDeviceThatWasNotAskedFor) {
  for (const std::string device : {"", "lo"}) {
    const AgentOptions options{.backend = "ucx", .token = "test", .nic = device};
    const Agent owner(options);
    const Grant grant = owner.expose("w", shaped({3 * kMiB}, 1));
    const Peer peer = Agent(options).connect(owner.address());
    const TensorSet local = shaped({3 * kMiB});
    peer.read("w", local).wait();
    EXPECT_TRUE(holds(local, 1));
    EXPECT_THAT(peer.route(),
                ::testing::EndsWith(device.empty() ? "sysv on this host" : "tcp on lo"));
    EXPECT_EQ(count_listeners(), device.empty() ? 2 : 4) << "the agents' own, and their workers'";
  }
}

TEST(UcxAnywhere, LeavesTheSignalHandlersAlone) {
  // The test needs a new process, which has not loaded UCX.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto load = [] {
    const auto before = signal_handlers();
    const Agent agent({.backend = "ucx", .token = "test"});
    std::_Exit(signal_handlers() == before ? 0 : 1);
  };
  EXPECT_EXIT(load(), ::testing::ExitedWithCode(0), "");
}

TEST(UcxAnywhere, UsesEveryDeviceThatWasNamedUnlessTheUserSaysOtherwise) {
  const auto route_on = [](const std::string& devices) {
    const AgentOptions options{.backend = "ucx", .token = "test", .nic = devices};
    const Agent owner(options);
    const Grant grant = owner.expose("w", shaped({3 * kMiB}, 1));
    const Peer peer = Agent(options).connect(owner.address());
    const TensorSet local = shaped({3 * kMiB});
    peer.read("w", local).wait();
    EXPECT_TRUE(holds(local, 1));
    return peer.route();
  };
  const Status tried = on_private_interfaces([&] {
    const std::string route = route_on("rail0,rail1");
    if (route.starts_with("ucx, UCX 1.13.")) {
      EXPECT_THAT(route, ::testing::EndsWith("rail0,rail1, of which this release uses one"));
      return;
    }
    EXPECT_THAT(route, ::testing::EndsWith("rail0,rail1, up to 2 at once"));
    ::setenv("UCX_MAX_RMA_RAILS", "1", 1);
    EXPECT_THAT(route_on("rail0,rail1"), ::testing::EndsWith("up to 1 at once"));
    ::unsetenv("UCX_MAX_RMA_RAILS");
  });
  if (!tried.ok()) GTEST_SKIP() << tried.message();
}

TEST(UcxAnywhere, NamesADeviceThatIsNotThere) {
  EXPECT_ERROR(Agent({.backend = "ucx", .token = "test", .nic = "mlx5_9:1"}), ResourceError,
               "UCX cannot start rc on mlx5_9:1");
}

}  // namespace
}  // namespace towline::test
