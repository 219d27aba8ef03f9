#include <towline/transport/rpc/typed_service.hpp>

#include "support/backend_test.hpp"
#include "support/hex.hpp"

namespace towline::test {
namespace {

template <uint8_t kVersion>
struct AdderHeader {
  uint8_t version = kVersion;

  void check() const {
    if (version != kVersion) throw MismatchError("another version");
  }
};

struct Add {
  using Reply = uint32_t;
  Trailing<uint32_t> terms;
};

struct AwaitRelease {
  using Reply = rpc::NoReply;
};

struct Unknown {
  using Reply = rpc::NoReply;
};

using AdderApi = rpc::Interface<AdderHeader<1>, Add, AwaitRelease>;
constexpr AdderApi kAdder("adder");

class Adder final : public rpc::TypedService<Adder, AdderApi> {
 public:
  explicit Adder(Event released) : released_(std::move(released)) {}

  static uint32_t handle(const Add& add) { return add.terms.at(0) + add.terms.at(1); }
  std::optional<Event> start(const AwaitRelease& /*request*/) { return released_; }

 private:
  const Event released_;
};

class TypedCalls : public testing::Test {
 protected:
  TypedCalls() {
    server_.serve("adder", [released = released_] { return std::make_unique<Adder>(released); });
  }

  const Event released_;
  const Agent server_{options_for("tcp")};
  const Peer peer_ = Agent(options_for("tcp")).connect(server_.address());
};

TEST_F(TypedCalls, ARequestIsAHeaderAPositionAndItsFields) {
  EXPECT_EQ(AdderApi::bytes_of(Add{{2, 3}}), from_hex("01 00 02000000 03000000"));
  EXPECT_EQ(AdderApi::bytes_of(AwaitRelease()), from_hex("01 01"));
  EXPECT_EQ((rpc::Interface<rpc::NoHeader, Add>::bytes_of(Add{{2}})), from_hex("02000000"));
}

TEST_F(TypedCalls, ALaterCallPassesOneThatIsDeferred) {
  const auto deferred = kAdder.ask(peer_, AwaitRelease());
  EXPECT_EQ(kAdder.call(peer_, Add{{2, 3}}), 5);
  EXPECT_FALSE(deferred.answered().done());
  released_.set();
  deferred.get();
}

TEST_F(TypedCalls, AnotherVersionOrAnUnknownRequestIsRefused) {
  const rpc::Interface<AdderHeader<2>, Add, AwaitRelease> newer("adder");
  EXPECT_ERROR(newer.call(peer_, Add{{2, 3}}), MismatchError, "another version");
  const rpc::Interface<AdderHeader<1>, Add, AwaitRelease, Unknown> longer("adder");
  EXPECT_ERROR(longer.call(peer_, Unknown()), FormatError, "does not know this request");
}

}  // namespace
}  // namespace towline::test
