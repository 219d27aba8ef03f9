#include <sys/socket.h>

#include <towline/common/codec.hpp>
#include <towline/transport/control/channel.hpp>
#include <towline/transport/control/handshake.hpp>
#include <towline/transport/io/address.hpp>

#include "support/backend_test.hpp"
#include "support/relay.hpp"

namespace towline::test {
namespace {

/// A server that answers its first caller with fixed bytes.
class Impostor {
 public:
  explicit Impostor(std::string answer) {
    std::tie(listener_, address_) = listen_loopback();
    thread_ = std::jthread([this, answer = std::move(answer)] {
      const Descriptor caller(::accept(listener_.get(), nullptr, nullptr));
      ::send(caller.get(), answer.data(), answer.size(), MSG_NOSIGNAL);
      for (char byte = 0; ::read(caller.get(), &byte, 1) == 1;) heard_ += byte;
    });
  }

  const std::string& address() const { return address_; }
  const std::string& heard() {
    thread_.join();
    return heard_;
  }

 private:
  Descriptor listener_;
  std::string address_;
  std::string heard_;
  std::jthread thread_;
};

Peer dial(const std::string& address, Duration limit = 60s) {
  return Agent({.token = "a very secret token", .connect_timeout = limit}).connect(address);
}

TEST(Address, AsPeopleTypeIt) {
  EXPECT_EQ(Address::parse(" node-0.cluster:7700\n").str(), "node-0.cluster:7700");
  EXPECT_EQ(Address::parse("[::1]:80").host, "::1");
  EXPECT_EQ(Address::parse("::1", 7700).str(), "[::1]:7700");
  EXPECT_EQ(Address::parse("[::1]", 7700).str(), "[::1]:7700");
  EXPECT_EQ(Address::parse(":9").str(), "127.0.0.1:9");
  EXPECT_ERROR(Address::parse("node0"), InvalidArgumentError, "no port");
  EXPECT_ERROR(Address::parse("node0:70000"), InvalidArgumentError, "0 to 65535");
  EXPECT_ERROR(Address::parse("tcp://node0:1"), InvalidArgumentError, "no scheme");
  EXPECT_ERROR(Address::parse("a b:1"), InvalidArgumentError, "no host is spelled so");
}

TEST(Options, AreCheckedByName) {
  AgentOptions options;
  set_option(options, "peer_timeout", "2.5");
  set_option(options, "max_region_size", "1MiB");
  EXPECT_EQ(options.peer_timeout, 2500ms);
  EXPECT_EQ(options.max_region_size, kMiB);
  EXPECT_ERROR(set_option(options, "stream", "2"), InvalidArgumentError, "no option 'stream'");
  EXPECT_ERROR(set_option(options, "streams", "two"), InvalidArgumentError,
               "streams: 'two' is not");
  EXPECT_ERROR(Agent({.backend = "rdma"}), InvalidArgumentError,
               "(auto, shm, verbs, tcp, ucx, libfabric)");
}

TEST(Handshake, ListensOnLoopbackAndNamesAPortInUse) {
  const Agent first(options_for("tcp"));
  EXPECT_THAT(first.address(), ::testing::StartsWith("127.0.0.1:"));
  EXPECT_ERROR(Agent({.listen = first.address(), .token = "t"}), ResourceError, "already in use");
}

TEST(Handshake, NamesWhatIsAtAWrongAddress) {
  const std::string closed = listen_loopback().second;
  EXPECT_ERROR(dial(closed), ConnectionError, closed + ": connection refused");
  const Impostor silent("");
  EXPECT_ERROR(dial(silent.address(), 200ms), ConnectionError, "no answer within 0.2 s");
  const Impostor web("HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n");
  EXPECT_ERROR(dial(web.address()), ConnectionError, "not a Towline agent");
}

TEST(Handshake, NamesAnotherWireVersion) {
  Greeting newer = Greeting::fresh();
  newer.version = 5;
  const Impostor future(Encoder().put(newer).take());
  EXPECT_ERROR(dial(future.address()), MismatchError, "wire version is 5 and this build's is 4");
}

TEST(Handshake, TheListenerMustProveTheTokenAndNeverHearsIt) {
  Impostor thief(Encoder().put(Greeting::fresh()).put(Proof{SessionId{1}, {}}).take());
  EXPECT_ERROR(dial(thief.address()), AccessError, "could not prove");
  EXPECT_EQ(thief.heard().size(), sizeof(Greeting) + sizeof(Proof));
}

TEST(Handshake, AProofFitsOneSocketAndOneSide) {
  const Handshake first{Greeting::fresh(), Greeting::fresh()};
  const Handshake replayed{first.dialer, Greeting::fresh()};
  const Proof proof = first.prove(HandshakeSide::kDialer, SessionId::kNone, "t");
  EXPECT_TRUE(first.verify(HandshakeSide::kDialer, proof, "t"));
  EXPECT_FALSE(replayed.verify(HandshakeSide::kDialer, proof, "t"));
  EXPECT_FALSE(first.verify(HandshakeSide::kListener, proof, "t"));
}

TEST(Handshake, StrangersAreDroppedAndStallNoOne) {
  const Agent owner({.token = "a very secret token", .connect_timeout = 500ms});
  const Descriptor mute = connect_loopback(owner.address());
  const Descriptor noisy = connect_loopback(owner.address());
  const std::string noise(sizeof(Greeting), 'x');
  ASSERT_EQ(::write(noisy.get(), noise.data(), noise.size()), std::ssize(noise));
  EXPECT_TRUE(dial(owner.address()).connected());
  char byte = 0;
  EXPECT_EQ(::read(noisy.get(), &byte, 1), 0);
  EXPECT_EQ(::read(mute.get(), &byte, 1), 0);
}

TEST(Channels, OneThatCannotSendClosesInsteadOfLosingTheMessage) {
  // A packet socket refuses a message above its buffer's size, and goes on receiving.
  std::array<int, 2> ends{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), 0);
  const Descriptor far(ends[1]);
  const int smallest = 1;
  ASSERT_EQ(::setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &smallest, sizeof smallest), 0);
  Loop loop("test");
  Channel channel(loop, Descriptor(ends[0]), 1000s);
  const Event closed;
  channel.start(
      {[](const Message& /*message*/) {}, [closed](const Status& why) { closed.set(why); }});
  channel.send({MessageKind::kNotice, 1, std::string(kMiB, 'x')});
  EXPECT_ERROR(closed.wait(30s), ConnectionError, "Message too long");
  channel.close("");
}

TEST(Notices, AreBoundedAndTheSenderIsTold) {
  const Agent owner(options_for("tcp"));
  const Grant grant = owner.expose("w", {}, true);
  const Peer peer = Agent(options_for("tcp")).connect(owner.address());
  EXPECT_ERROR(peer.write("w", {}, {.notice = std::string(kMiB + 1, 'x')}), InvalidArgumentError,
               "at most 1.0 MiB");
  const auto send = [&] { peer.write("w", {}, {.notice = std::string(kMiB, 'x')}).wait(); };
  for (int i = 0; i < 63; ++i) send();
  EXPECT_ERROR(send(), ResourceError, "63 notices are unread");
  EXPECT_EQ(owner.next_notice().size(), kMiB);
  send();
}

}  // namespace
}  // namespace towline::test
