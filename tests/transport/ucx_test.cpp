// What the ucx backend must leave alone.

#include <netinet/in.h>
#include <sys/socket.h>

#include <csignal>
#include <filesystem>

#include "support/backend_test.hpp"

namespace towline::test {
namespace {

TEST(UcxAnywhere, OpensNoDeviceThatWasNotAskedFor) {
  const Agent owner({.backend = "ucx", .token = "test"});
  const Peer peer = Agent({.backend = "ucx", .token = "test"}).connect(owner.address());
  EXPECT_THAT(peer.route(), ::testing::ContainsRegex("^ucx, UCX 1\\..*, tcp on lo$"));
  int listeners = 0;
  for (const int number : open_descriptors()) {
    std::error_code gone;
    const std::string target = std::filesystem::read_symlink(text("/proc/self/fd/", number), gone);
    EXPECT_THAT(target, ::testing::Not(::testing::HasSubstr("infiniband")));
    sockaddr_in6 bound{};
    socklen_t size = sizeof bound;
    if (::getsockname(number, reinterpret_cast<sockaddr*>(&bound), &size) != 0) continue;
    if (bound.sin6_family == AF_INET6) {
      EXPECT_TRUE(IN6_IS_ADDR_LOOPBACK(&bound.sin6_addr));
    } else if (bound.sin6_family == AF_INET) {
      EXPECT_EQ(ntohl(reinterpret_cast<sockaddr_in*>(&bound)->sin_addr.s_addr), INADDR_LOOPBACK);
      int listens = 0;
      size = sizeof listens;
      ::getsockopt(number, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size);
      listeners += listens;
    }
  }
  EXPECT_EQ(listeners, 4) << "two agents, and a worker on each side";
}

TEST(UcxAnywhere, LeavesTheSignalHandlersAlone) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A new process, which has not loaded UCX.
  const auto handlers = [] {
    std::vector<void (*)(int)> found;
    for (int signal = 1; signal < SIGRTMIN - 2; ++signal) {
      struct sigaction action{};
      ::sigaction(signal, nullptr, &action);
      found.push_back(action.sa_handler);
    }
    return found;
  };
  const auto load = [&] {
    const auto before = handlers();
    const Agent agent({.backend = "ucx", .token = "test"});
    std::_Exit(handlers() == before ? 0 : 1);
  };
  EXPECT_EXIT(load(), ::testing::ExitedWithCode(0), "");
}

TEST(UcxAnywhere, NamesADeviceThatIsNotThere) {
  EXPECT_ERROR(Agent({.backend = "ucx", .token = "test", .device = "mlx5_9:1"}), ResourceError,
               "UCX cannot start rc on mlx5_9:1");
}

}  // namespace
}  // namespace towline::test
