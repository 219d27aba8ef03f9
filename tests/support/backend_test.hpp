#pragma once

#include <cstdlib>

#include <towline/transport/agent.hpp>

#include "support/device_test.hpp"
#include "support/expect.hpp"
#include "support/machine.hpp"
#include "support/patterns.hpp"

namespace towline::test {

// Over sockets, libfabric 1.17 would otherwise take 20 ms for each of the tests' many connections.
inline const int kQuickConnections = ::setenv("FI_OFI_RXM_CM_PROGRESS_INTERVAL", "100", 0);

inline AgentOptions options_for(std::string backend) {
  AgentOptions options{.backend = std::move(backend), .token = "test"};
  options.connect_timeout = options.peer_timeout = 60s;
  // A packet that Soft-RoCE drops is sent again after a seventh of this time.
  options.rail_timeout = 8s;
  if (options.backend == "ucx" && in_guest()) options.nic = "rxe0";
  return options;
}

/// Skips a test whose backend is not at hand. The `verbs` tests reshape the network, so they run
/// only in the guest.
#define REQUIRE_BACKEND(name) \
  if (std::string_view(name) == "verbs" && !in_guest()) GTEST_SKIP() << "runs in softroce.verbs"

/// A test that every backend must pass. The parameter is a backend, and perhaps an underscore and
/// the memory that its tensors are made in.
class BackendTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    REQUIRE_BACKEND(backend());
    REQUIRE_MEMORY(GetParam().substr(std::min(GetParam().size(), backend().size() + 1)));
  }
  void TearDown() override { use_memory("").check(); }

  static std::string backend() { return GetParam().substr(0, GetParam().find('_')); }
  static AgentOptions options() { return options_for(backend()); }

  /// Returns true if a NIC moves the bytes, with no help from the owner's process.
  static bool uses_nic() { return in_guest() && (backend() == "verbs" || backend() == "ucx"); }

  /// Returns options with short timeouts, for a test that waits for a peer to be given up on.
  static AgentOptions impatient() {
    AgentOptions changed = options();
    changed.peer_timeout = changed.rail_timeout = in_guest() ? 4s : 1s;
    return changed;
  }

  /// This size is more than an endpoint keeps in flight, and small enough for an emulated NIC.
  static constexpr int64_t kLarge = 12 * kMiB + 13;
};

inline std::string name_of_backend(const ::testing::TestParamInfo<std::string>& instance) {
  return instance.param;
}

#define ON_EVERY_BACKEND(Suite)                                                                   \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::Values("shm", "tcp", "ucx", "verbs", "libfabric"), \
                           name_of_backend)

/// Adds these to the instances on a real GPU, which skip where there is none.
#define ON_DEVICES(Suite, ...) \
  INSTANTIATE_TEST_SUITE_P(    \
      OnDevice, Suite, ::testing::Values("shm_cuda", "tcp_cuda", __VA_ARGS__), name_of_backend)

}  // namespace towline::test
