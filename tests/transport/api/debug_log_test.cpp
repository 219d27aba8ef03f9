// The debug log follows a transfer by its id, and a target's sessions by their peer.

#include <mutex>

#include <towline/common/log.hpp>

#include "support/backend_test.hpp"

namespace towline::test {
namespace {

class DebugLog : public SimulatedTest {
 protected:
  void SetUp() override {
    SimulatedTest::SetUp();
    set_log_sink([heard = heard_](LogLevel level, std::string_view line) {
      const std::scoped_lock lock(heard->mutex);
      if (level == LogLevel::kDebug) heard->lines.emplace_back(line);
    });
    set_debug_log(true);
  }

  void TearDown() override {
    set_debug_log(false);
    set_log_sink({});
    SimulatedTest::TearDown();
  }

  std::vector<std::string> lines() const {
    const std::scoped_lock lock(heard_->mutex);
    return heard_->lines;
  }

  /// Returns "transfer N: " for the transfer that was submitted last.
  std::string last_transfer() const {
    std::string prefix;
    for (const std::string& line : lines()) {
      if (const size_t at = line.find("submitted: "); at != std::string::npos)
        prefix = line.substr(0, at);
    }
    EXPECT_THAT(prefix, ::testing::MatchesRegex("transfer [1-9][0-9]*: "));
    return prefix;
  }

  /// Expects lines that start with `prefix` and contain the `steps`, in that order.
  void expect_steps(const std::string& prefix, const std::vector<std::string>& steps) const {
    size_t next = 0;
    for (const std::string& line : lines()) {
      if (next < steps.size() && line.starts_with(prefix) &&
          line.find(steps[next]) != std::string::npos)
        ++next;
    }
    EXPECT_EQ(next, steps.size()) << ::testing::PrintToString(lines());
  }

 private:
  struct HeardLines {
    std::mutex mutex;
    std::vector<std::string> lines;
  };

  const std::shared_ptr<HeardLines> heard_ = std::make_shared<HeardLines>();
};

TEST_F(DebugLog, FollowsATransferOnBothSidesAndShowsNoSecret) {
  AgentOptions options = options_for("tcp");
  options.token = "a secret token";
  const Agent owner(options);
  const Grant grant = owner.expose("w", on_host(shaped({1000})), true);
  const Peer peer = Agent(options).connect(owner.address());
  const Event gate;
  const Transfer write = peer.write("w", on_host(shaped({1000}, 1)),
                                    {.notice = "a secret notice", .after = gate, .checksum = true});
  gate.set();
  write.wait();
  const std::string first = last_transfer();
  expect_steps(first, {"submitted: write 'w' to " + owner.address(), "waiting for its gate",
                       "lease requested", "planned: bytes 1000, runs 1, urgent, host memory",
                       "queued 1000 B on tcp", "landed", "checksum", "notice", " us: ok"});

  peer.read("w", on_host(shaped({1000})), {.urgent = false}).wait();
  EXPECT_NE(last_transfer(), first);
  expect_steps(last_transfer(), {"read 'w' from", "holds a lease", "bulk", " us: ok"});
  grant.revoke();
  owner.close();
  expect_steps("peer 127.0.0.1:", {"session opened", "link set up on tcp", "opened grant 1, 'w'",
                                   "checksum of grant 1", "notice of 15 B", "recalling grant 1",
                                   "released grant 1", "session closed"});
  EXPECT_THAT(lines(), ::testing::Each(::testing::Not(::testing::HasSubstr("secret"))));
}

TEST_F(DebugLog, SaysWhyATransferFailed) {
  const Agent owner(options_for("tcp"));
  const Peer peer = Agent(options_for("tcp")).connect(owner.address());
  peer.read("w", {}, {.after = Event()}).cancel();
  expect_steps(last_transfer(), {"stopping: it was cancelled", " us: failed: it was cancelled"});
  EXPECT_ERROR(peer.read("w", {}).wait(), NotFoundError, "'w'");
  expect_steps(last_transfer(), {"lease requested", " us: failed: it exposes nothing named 'w'"});
  EXPECT_ERROR(peer.call("absent", ""), NotFoundError, "'absent'");
  expect_steps("peer ", {"refused a request: it exposes nothing", "call to 'absent'"});
}

TEST_F(DebugLog, GivesTheLegsOfASplitTransferItsId) {
  const Agent owner(options_for("tcp"));
  const Peer peer = Agent(options_for("tcp")).connect(owner.address());
  const Grant on_device = owner.expose("gpu", shaped({1000}, 1));
  peer.read("gpu", shaped({1000})).wait();
  expect_steps(last_transfer(), {"staged here, staged at the target", "for a ring", "gathering",
                                 "queued 1000 B", "scattering", "landed"});
  expect_steps("peer ", {"the ring", "staging 1000 B from grant 1"});

  const Grant matrix = owner.expose("matrix", on_host(shaped({100, 100}, 1)));
  const TensorSet by_columns(std::make_shared<const Layout>(
                                 std::vector<Layout::Entry>{{"t0", {{}, {100, 100}, {1, 100}}}}),
                             on_host(shaped({100, 100})).memory());
  peer.read("matrix", by_columns).wait();
  expect_steps(last_transfer(), {"reordered", "queued", "reordering", "landed"});
}

TEST_F(DebugLog, IsSilentWhileOffAndAboutATransferThatBeganThen) {
  set_debug_log(false);
  const Agent owner(options_for("tcp"));
  const Grant grant = owner.expose("w", on_host(shaped({8})));
  const Peer peer = Agent(options_for("tcp")).connect(owner.address());
  peer.read("w", on_host(shaped({8}))).wait();
  const Event gate;
  const Transfer gated = peer.read("w", on_host(shaped({8})), {.after = gate});
  EXPECT_THAT(lines(), ::testing::IsEmpty());
  set_debug_log(true);
  gate.set();
  gated.wait();
  EXPECT_THAT(lines(), ::testing::Each(::testing::Not(::testing::StartsWith("transfer"))));
}

}  // namespace
}  // namespace towline::test
