// These tests fix the bytes of a store's requests and replies, which docs/wire.md lists.

#include <towline/engine/store/protocol.hpp>

#include "support/expect.hpp"
#include "support/hex.hpp"

namespace towline::test {
namespace {

using pooling::StoreApi;

TEST(StoreBytes, NamesOfTheServiceAndOfAGrant) {
  EXPECT_EQ(pooling::kStoreApi.name(), "pool-store");
  EXPECT_EQ(pooling::slab_grant_name(0xab), "slab@00000000000000ab");
}

TEST(StoreBytes, Open) {
  EXPECT_EQ(StoreApi::bytes_of(pooling::OpenStore{"s"}), from_hex("03 00 0100000000000000 73"));
  EXPECT_EQ(encode(pooling::OpenStore::Reply()), "");
}

TEST(StoreBytes, ValueDescription) {
  EXPECT_EQ(encode(pooling::ValueDescription{5, 11, {2, 3}}),
            from_hex("05 0b 0200000000000000 0300000000000000"));
}

TEST(StoreBytes, Reserve) {
  EXPECT_EQ(StoreApi::bytes_of(pooling::ReserveValues{"s", {{"a", "dd", 24}, {"b", "e", 0}}}),
            from_hex("03 01 0100000000000000 73 0100000000000000 61 0200000000000000 6464 "
                     "1800000000000000 0100000000000000 62 0100000000000000 65 "
                     "0000000000000000"));
  pooling::ReserveValues::Reply reply{6, {}};
  reply.items.push_back({7, 64});
  reply.items.push_back({8, 128});
  EXPECT_EQ(encode(reply),
            from_hex("0600000000000000 0700000000000000 4000000000000000 0800000000000000 "
                     "8000000000000000"));
}

TEST(StoreBytes, LookUp) {
  const std::vector<std::string_view> keys{"a", "bb"};
  EXPECT_EQ(StoreApi::bytes_of(pooling::LookUpValues{"s", keys}),
            from_hex("03 03 0100000000000000 73 0100000000000000 61 0200000000000000 6262"));
  pooling::LookUpValues::Reply reply{6, {}};
  reply.items.push_back({"dd", {7, 64}});
  reply.items.push_back({"e", {8, 128}});
  EXPECT_EQ(encode(reply),
            from_hex("0600000000000000 0200000000000000 6464 0700000000000000 4000000000000000 "
                     "0100000000000000 65 0800000000000000 8000000000000000"));
}

TEST(StoreBytes, Erase) {
  const std::vector<std::string_view> keys{"a", "bb"};
  EXPECT_EQ(StoreApi::bytes_of(pooling::EraseValues{"s", keys}),
            from_hex("03 05 0100000000000000 73 0100000000000000 61 0200000000000000 6262"));
  EXPECT_EQ(encode(pooling::EraseValues::Reply()), "");
}

TEST(StoreBytes, EndsOfAHold) {
  using pooling::EndHold;
  using enum pooling::HoldOutcome;
  EXPECT_EQ(StoreApi::bytes_of(EndHold<kCommit>{"s", 6}),
            from_hex("03 02 0100000000000000 73 0600000000000000"));
  EXPECT_EQ(StoreApi::bytes_of(EndHold<kRelease>{"s", 6}),
            from_hex("03 04 0100000000000000 73 0600000000000000"));
  EXPECT_EQ(StoreApi::bytes_of(EndHold<kAbandon>{"s", 6}),
            from_hex("03 06 0100000000000000 73 0600000000000000"));
  EXPECT_EQ(encode(EndHold<kCommit>::Reply()), "");
}

}  // namespace
}  // namespace towline::test
