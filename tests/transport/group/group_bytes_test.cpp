// These tests fix the bytes of the messages between a group's ranks, which docs/wire.md lists.

#include <towline/transport/group/rank_message.hpp>

#include "support/expect.hpp"
#include "support/hex.hpp"

namespace towline::test {
namespace {

using enum RankMessageKind;

TEST(GroupBytes, ServiceNameAndReply) {
  EXPECT_EQ(kRankApi.name(), "towline.group");
  EXPECT_EQ(encode(RankMessage::Reply()), "");
}

TEST(GroupBytes, HelloAndFlush) {
  EXPECT_EQ(RankApi::bytes_of(RankMessage{kHello, "", encode(RankHello{3})}),
            from_hex("00 0000000000000000 0400000000000000 03000000"));
  EXPECT_EQ(RankApi::bytes_of(RankMessage{kFlush}),
            from_hex("04 0000000000000000 0000000000000000"));
}

TEST(GroupBytes, OfferWithAndWithoutAGrant) {
  const std::string grant = encode(CollectiveOffer{"c", "gg", "lll"});
  EXPECT_EQ(RankApi::bytes_of(RankMessage{kOffer, "s/", grant}),
            from_hex("01 0200000000000000 732f 1e00000000000000 0100000000000000 63 "
                     "0200000000000000 6767 0300000000000000 6c6c6c"));
  EXPECT_EQ(RankApi::bytes_of(RankMessage{kOffer, "s/", encode(CollectiveOffer{"c"})}),
            from_hex("01 0200000000000000 732f 1900000000000000 0100000000000000 63 "
                     "0000000000000000 0000000000000000"));
}

TEST(GroupBytes, ReadyDoneAndFailure) {
  EXPECT_EQ(RankApi::bytes_of(RankMessage{kReady, "s/", "can"}),
            from_hex("05 0200000000000000 732f 0300000000000000 63616e"));
  EXPECT_EQ(RankApi::bytes_of(RankMessage{kDone, "s/"}),
            from_hex("02 0200000000000000 732f 0000000000000000"));
  const std::string failure = Status(Code::kRank, "no").serialize();
  EXPECT_EQ(RankApi::bytes_of(RankMessage{kFailure, "s/", failure}),
            from_hex("03 0200000000000000 732f 0300000000000000 0d 6e6f"));
}

}  // namespace
}  // namespace towline::test
