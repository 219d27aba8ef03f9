// These tests check the documented limits: real use stays well inside them, and whatever exceeds
// one is refused.

#include <sys/resource.h>
#include <sys/socket.h>

#include <numeric>

#include <towline/storage/layout/planner.hpp>

#include "support/backend_test.hpp"
#include "support/child.hpp"
#include "support/relay.hpp"
#include "support/rogue_peer.hpp"

namespace towline::test {
namespace {

using ::testing::HasSubstr;

class Scale : public BackendTest {};

TEST_P(Scale, AMillionPiecesInOneBatch) {
  const int64_t count = repeats(1'000'000);
  Dims backwards(count);
  std::iota(backwards.rbegin(), backwards.rend(), 0);
  const TensorSet remote = shaped({count, 8}, 1);
  const TensorSet local = shaped({count, 8});
  const Agent owner(options());
  const Grant grant = owner.expose("w", remote);
  const Peer peer = Agent(options()).connect(owner.address());
  peer.read("w", local, {.remote_rows = backwards, .local_rows = backwards, .checksum = true})
      .wait();
  EXPECT_TRUE(holds(local, 1));
}

TEST_P(Scale, AnOwnerServes256Peers) {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  if (::setrlimit(RLIMIT_NOFILE, &files) != 0 || files.rlim_cur < 8192) {
    GTEST_SKIP() << "too few descriptors are allowed";
  }
  const Agent owner(options());
  const Agent reader(options());
  const Grant grant = owner.expose("w", shaped({10'000}, 1));
  std::vector<std::pair<TensorSet, Peer>> peers;
  while (std::ssize(peers) < (uses_nic() ? repeats(256) : 256)) {
    peers.emplace_back(shaped({10'000}), reader.connect(owner.address()));
  }
  std::vector<Transfer> reads;
  reads.reserve(peers.size());
  for (const auto& [local, peer] : peers) reads.push_back(peer.read("w", local));
  for (const Transfer& read : reads) read.wait();
  for (const auto& [local, peer] : peers) EXPECT_TRUE(holds(local, 1));
}

ON_EVERY_BACKEND(Scale);
ON_DEVICES(Scale, "tcp_simulated");

class Limits : public ::testing::Test {
 protected:
  void expect_others_are_served() {
    const TensorSet local = shaped({kMiB});
    Agent(options_for("tcp")).connect(owner_.address()).read("w", local).wait(30s);
    EXPECT_TRUE(holds(local, 1));
  }

  Agent owner_{options_for("tcp")};
  Grant grant_ = owner_.expose("w", shaped({kMiB}, 1));
};

TEST_F(Limits, TooManyPiecesAreRefusedBeforeAnyIsPlanned) {
  const uint64_t memory = process_status("VmHWM");
  EXPECT_ERROR(plan_copy(Layout({{"t", View{{}, {64, 1 << 20, 1 << 20}, {1, 64, 1 << 26}}}}),
                         Layout({{"t", View::contiguous({}, {64, 1 << 20, 1 << 20})}})),
               ResourceError, "more than 16777216 scattered pieces");
  EXPECT_LT(process_status("VmHWM"), memory + 16 * 1024);
}

TEST_F(Limits, AFrameThatIsTooLargeIsRefusedOnItsHeader) {
  RoguePeer rogue(owner_);
  rogue.say_header(MessageKind::kCall, Message::kMaxBody + 1);
  EXPECT_THAT(rogue.hear(), HasSubstr("above the limit of 256.0 MiB"));
  expect_others_are_served();
}

TEST_F(Limits, APeerTooManyIsToldSo) {
  AgentOptions options = options_for("auto");
  options.max_peers = 2;
  const Agent owner(options);
  const Agent dialer(options);
  const std::array peers{dialer.connect(owner.address()), dialer.connect(owner.address())};
  EXPECT_ERROR(dialer.connect(owner.address()), ConnectionError, "it has 2 peers already");
  EXPECT_TRUE(peers[0].connected());
  peers[1].close();
  EXPECT_TRUE(eventually([&] { return attempt([&] { dialer.connect(owner.address()); }).ok(); }));
}

TEST_F(Limits, APeerThatThereAreNoDescriptorsForIsToldSo) {
  for (const std::string backend : {"shm", "tcp"}) {
    Child owner(options_for(backend));
    ASSERT_EQ(owner.ask("limit-descriptors 128"), "ok");
    const Agent dialer(options_for(backend));
    std::vector<Peer> peers;
    const auto crowd = [&] {
      while (peers.size() < 128) peers.push_back(dialer.connect(owner.address()));
    };
    EXPECT_ERROR(crowd(), ConnectionError, "raise its `ulimit -n`");
    EXPECT_GT(peers.size(), 5);
  }
}

TEST_F(Limits, ATransferTooManyIsRefusedAtOnce) {
  if (TOWLINE_SANITIZED) GTEST_SKIP() << "a million transfers take too much memory here";
  const Peer peer = Agent(options_for("tcp")).connect(owner_.address());
  const Prepared read = peer.prepare_read("w", shaped({kMiB}));
  const Event never;
  for (int started = 0; started < 1 << 20; ++started) read.run({.after = never});
  EXPECT_ERROR(read.run().wait(0s), ResourceError, "1048576 transfers to it are under way");
}

TEST_F(Limits, AFloodOfStrangersTakesFewDescriptorsAndStallsNoOne) {
  Child owner(options_for("tcp"));
  ASSERT_EQ(owner.ask("limit-descriptors 128"), "ok");
  ASSERT_EQ(owner.ask("expose w 1000 1"), "ok");
  std::vector<Descriptor> strangers;
  while (strangers.size() < 400) strangers.push_back(connect_loopback(owner.address()));
  const TensorSet local = shaped({1000});
  AgentOptions hurried = options_for("tcp");
  hurried.connect_timeout = 20s;  // This is less time than the target gives a stranger.
  Agent(hurried).connect(owner.address()).read("w", local).wait();
  EXPECT_TRUE(holds(local, 1));
}

TEST_F(Limits, APeerThatDoesNotReadItsDataStallsNoOne) {
  std::deque<RoguePeer> rogues;
  while (rogues.size() < 8) {
    RoguePeer& rogue = rogues.emplace_back(owner_);
    const GrantId grant = rogue.open("w");
    for (int asked = 0; asked < 64; ++asked) {
      rogue.slice({grant, sockets::SliceOpcode::kRead, 0, 0, {0, kMiB}}, "", 0);
    }
  }
  expect_others_are_served();
}

#ifdef __SANITIZE_THREAD__
constexpr bool kGigabytesAreTooSlow = true;
#else
constexpr bool kGigabytesAreTooSlow = false;
#endif

class Echo final : public Service {
 public:
  explicit Echo(Event go) : go_(std::move(go)) {}

  std::string answer(std::string_view request) override {
    go_.wait();
    return std::string(request);
  }

 private:
  Event go_;
};

TEST_F(Limits, APeerThatDoesNotReadItsAnswersIsCutOff) {
  if (kGigabytesAreTooSlow) GTEST_SKIP() << "too slow under ThreadSanitizer";
  const Event go;
  go.set();
  owner_.serve("echo", [go] { return std::make_unique<Echo>(go); });
  RoguePeer rogue(owner_);
  const std::string call =
      Encoder().put(std::string("echo")).put(std::string(8 * kMiB, 'x')).take();
  int sent = 0;
  while (sent < 1000 && rogue.say(MessageKind::kCall, call)) ++sent;
  EXPECT_GE(sent, 64);
  EXPECT_LT(sent, 1000);
  expect_others_are_served();
}

TEST_F(Limits, RequestsThatPileUpAreRefusedAndStallNoOne) {
  if (kGigabytesAreTooSlow) GTEST_SKIP() << "too slow under ThreadSanitizer";
  const Event go;
  owner_.serve("echo", [go] { return std::make_unique<Echo>(go); });
  RoguePeer rogue(owner_);
  const std::string call =
      Encoder().put(std::string("echo")).put(std::string(8 * kMiB, 'x')).take();
  for (int sent = 0; sent < 64; ++sent) rogue.say(MessageKind::kCall, call);
  EXPECT_THAT(rogue.hear(), HasSubstr("over 512.0 MiB of this side's requests await an answer"));
  expect_others_are_served();
  go.set({Code::kCancelled, "enough"});
}

}  // namespace
}  // namespace towline::test
