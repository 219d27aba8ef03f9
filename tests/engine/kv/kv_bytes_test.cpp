// These tests fix the bytes of the KV hand-off's tickets, requests and replies, which docs/wire.md
// lists.

#include <towline/engine/kv/protocol.hpp>
#include <towline/engine/kv/ticket.hpp>

#include "support/expect.hpp"
#include "support/hex.hpp"

namespace towline::test {
namespace {

using kv::OfferApi;

TEST(KvBytes, Ticket) {
  const std::string bytes = "towline-kv 2 h:1 18446744073709551615 1 2 3 4 9 1,8 7";
  const kv::OfferSource source{"h:1", UINT64_MAX, {1, 2, {3, 4, 9}, {1, 8}}};
  EXPECT_EQ(kv::Ticket::str(text(source), 7), bytes);
  EXPECT_THAT([] { kv::Ticket::parse("towline-kv 1 h:1 5 2 4 8 7"); },
              ::testing::ThrowsMessage<MismatchError>(
                  ::testing::HasSubstr("version 1 and this side's is 2")));
  const kv::Ticket parsed = kv::Ticket::parse(bytes);
  EXPECT_EQ(text(parsed.source), text(source));
  EXPECT_EQ(parsed.number, 7);
  EXPECT_EQ(source.name(), "kv-18446744073709551615");
}

TEST(KvBytes, Claim) {
  EXPECT_EQ(OfferApi::bytes_of(kv::ClaimOffer{7}), from_hex("00 0700000000000000"));
  EXPECT_EQ(encode(kv::ClaimOffer::Reply{3, 5, "gg", {9, 4}}),
            from_hex("0300000000000000 0500000000000000 0200000000000000 6767 0900000000000000 "
                     "0400000000000000"));
}

TEST(KvBytes, Geometry) {
  const std::string bytes = from_hex(
      "0100000000000000 5c00000000000000 01 0100000000000000 0100000000000000 "
      "30 09 0000000000000000 04 0200000000000000 6000000000000000 "
      "0400000000000000 1800000000000000 0300000000000000 0800000000000000 "
      "0800000000000000 0100000000000000 0300000000000000");
  const Layout tensors({{"keys", View::contiguous(DType::named("float16"), {2, 4, 3, 8})}});
  EXPECT_EQ(kv::Geometry::of(tensors, {.layout = "pthd"}).serialize(), bytes);
  EXPECT_EQ(kv::Geometry::parse(bytes).serialize(), bytes);
}

TEST(KvBytes, AwaitAndConfirm) {
  EXPECT_EQ(OfferApi::bytes_of(kv::AwaitLayer{7, 3}),
            from_hex("01 0700000000000000 0300000000000000"));
  EXPECT_EQ(encode(kv::AwaitLayer::Reply{3}), from_hex("0300000000000000"));
  EXPECT_EQ(OfferApi::bytes_of(kv::ConfirmReads{7}), from_hex("02 0700000000000000"));
  EXPECT_EQ(encode(kv::ConfirmReads::Reply{3}), from_hex("0300000000000000"));
}

TEST(KvBytes, FinishWithoutAndWithAFailure) {
  EXPECT_EQ(OfferApi::bytes_of(kv::FinishPull{7, 1, 2, 3, 4, {}}),
            from_hex("03 0700000000000000 0100000000000000 0200000000000000 0300000000000000 "
                     "0400000000000000"));
  const std::string failure = Status(Code::kTimeout, "late").serialize();
  EXPECT_EQ(OfferApi::bytes_of(kv::FinishPull{7, 1, 2, 3, 4, {failure}}),
            from_hex("03 0700000000000000 0100000000000000 0200000000000000 0300000000000000 "
                     "0400000000000000 06 6c617465"));
  EXPECT_EQ(encode(kv::FinishPull::Reply()), "");
}

}  // namespace
}  // namespace towline::test
