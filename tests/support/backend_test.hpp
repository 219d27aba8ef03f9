#pragma once

#include <towline/transport/agent.hpp>

#include "support/expect.hpp"
#include "support/patterns.hpp"

namespace towline::test {

inline bool in_guest() { return !environment("TOWLINE_TEST_IN_GUEST").empty(); }

inline AgentOptions options_for(std::string backend) {
  AgentOptions options{.backend = std::move(backend), .token = "test"};
  options.connect_timeout = options.peer_timeout = 60s;
  return options;
}

/// Skips a test whose backend is not at hand. The `verbs` tests reshape the network, so they run
/// only in the guest.
#define REQUIRE_BACKEND(name) \
  if (std::string_view(name) == "verbs" && !in_guest()) GTEST_SKIP() << "runs in softroce.suite"

/// A test that every backend must pass.
class BackendTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { REQUIRE_BACKEND(GetParam()); }

  static AgentOptions options() { return options_for(GetParam()); }

  /// For a test that waits for a peer to be given up on.
  static AgentOptions impatient() {
    AgentOptions changed = options();
    changed.peer_timeout = in_guest() ? 4s : 1s;
    return changed;
  }

  /// More than a link keeps in flight, and little enough for an emulated NIC.
  static constexpr int64_t kLarge = 12 * kMiB + 13;
};

#define ON_EVERY_BACKEND(Suite)                                        \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::Values("tcp", "verbs"), \
                           [](const auto& instance) { return instance.param; })

}  // namespace towline::test
