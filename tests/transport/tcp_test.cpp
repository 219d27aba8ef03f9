// What the tcp backend adds: the owner itself refuses requests outside a live grant.

#include <fcntl.h>
#include <sys/socket.h>

#include <towline/common/codec.hpp>
#include <towline/transport/control/dialer.hpp>
#include <towline/transport/control/message.hpp>
#include <towline/transport/tcp/wire.hpp>

#include "support/backend_test.hpp"

namespace towline::test {
namespace {

/// A token holder that speaks the protocol by hand, and so can break its rules.
class RoguePeer {
 public:
  explicit RoguePeer(const Agent& owner) {
    const Address address = Address::parse(owner.address());
    Authenticated control = dial(address, SessionId::kNone, options_for("tcp"));
    control_ = blocking(std::move(control.socket));
    ask(MessageKind::kLink, Encoder().put_string("tcp").put_string("").take());
    stream_ = blocking(dial(address, control.session, options_for("tcp")).socket);
  }

  GrantId open(const std::string& name) {
    return Decoder(ask(MessageKind::kOpen, name)).get<GrantId>();
  }

  /// The answer to a slice; shorter than `expected` if the owner hangs up.
  std::string slice(const tcp::SliceHeader& header, const std::string& data, size_t expected) {
    put(stream_, Encoder().put(header).take() + data);
    return get(stream_, expected);
  }

  /// The body of the next control message.
  std::string hear() {
    const std::string header = get(control_, 16);
    return get(control_, Decoder(std::string_view(header).substr(4)).get<uint32_t>());
  }

 private:
  static Descriptor blocking(Descriptor socket) {
    ::fcntl(socket.get(), F_SETFL, 0);
    return socket;
  }

  static void put(const Descriptor& socket, const std::string& bytes) {
    ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }

  static std::string get(const Descriptor& socket, size_t size) {
    std::string bytes(size, '\0');
    if (size > 0) {
      bytes.resize(std::max<ssize_t>(::recv(socket.get(), bytes.data(), size, MSG_WAITALL), 0));
    }
    return bytes;
  }

  std::string ask(MessageKind kind, const std::string& body) {
    const auto size = static_cast<uint32_t>(body.size());
    put(control_, Encoder().put(kind).put(size).put(uint64_t{1}).take() + body);
    return hear();
  }

  Descriptor control_;
  Descriptor stream_;
};

class TcpOwner : public ::testing::Test {
 protected:
  void expect_refused(const tcp::SliceHeader& header, const std::string& reason) {
    EXPECT_EQ(rogue_.slice(header, std::string(header.writes * 8UL, 'x'), 1), "");
    EXPECT_THAT(rogue_.hear(), ::testing::HasSubstr(reason));
    EXPECT_TRUE(holds(memory_, 1));
  }

  Agent owner_{options_for("tcp")};
  TensorSet memory_ = shaped({100}, 1);
  Grant grant_ = owner_.expose("w", memory_);
  RoguePeer rogue_{owner_};
};

TEST_F(TcpOwner, ServesAGoodSlice) {
  const std::string answer = rogue_.slice({rogue_.open("w"), 0, 0, {92, 8}}, "", 8);
  EXPECT_TRUE(std::ranges::equal(std::as_bytes(std::span(answer)), memory_.bytes("t0").last(8)));
}

TEST_F(TcpOwner, RefusesAGrantThatWasNotOpened) {
  expect_refused({GrantId{1}, 0, 0, {0, 8}}, "does not hold");
}

TEST_F(TcpOwner, RefusesBytesPastTheEnd) {
  expect_refused({rogue_.open("w"), 0, 0, {93, 8}}, "outside the grant");
}

TEST_F(TcpOwner, RefusesASizeThatWrapsAround) {
  expect_refused({rogue_.open("w"), 0, 0, {8, UINT64_MAX}}, "outside the grant");
}

TEST_F(TcpOwner, RefusesAWriteToAReadOnlyGrant) {
  expect_refused({rogue_.open("w"), 1, 0, {0, 8}}, "read-only");
}

TEST_F(TcpOwner, RefusesTooManyRegions) {
  expect_refused({rogue_.open("w"), 0, UINT32_MAX, {0, 8}}, "does not allow");
}

TEST_F(TcpOwner, FencesAPeerThatIgnoresARecall) {
  const GrantId id = rogue_.open("w");
  grant_.revoke();
  EXPECT_EQ(rogue_.slice({id, 0, 0, {0, 8}}, "", 8), "");
}

}  // namespace
}  // namespace towline::test
