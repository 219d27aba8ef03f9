// These tests fix the bytes of the directory's requests and stored values, which docs/wire.md
// lists.

#include <towline/engine/pool/directory/keys.hpp>
#include <towline/engine/pool/directory/remote_table.hpp>

#include "support/expect.hpp"
#include "support/hex.hpp"

namespace towline::test {
namespace {

using pooling::KeyStore;
using pooling::TableApi;

TEST(DirectoryBytes, Read) {
  using enum KeyStore::WhichKeys;
  EXPECT_EQ(TableApi::bytes_of(pooling::ReadKeys{{{"a/", kLast, 5}, {"b", kFirst, 6}}}),
            from_hex("03 00 0200000000000000 612f 02 0500000000000000 "
                     "0100000000000000 62 01 0600000000000000"));
  pooling::ReadKeys::Reply reply{9, {}};
  reply.ranges.resize(2);
  reply.ranges[0].push_back({"k", "vv", 7});
  EXPECT_EQ(encode(reply),
            from_hex("0900000000000000 0100000000000000 0100000000000000 6b 0200000000000000 7676 "
                     "0700000000000000 0000000000000000"));
}

TEST(DirectoryBytes, Write) {
  const pooling::WriteKeys request{
      {{"g", 4}}, {{"p", KeyStore::LeaseId{5}, "vv"}, {"d", KeyStore::LeaseId{6}}}};
  EXPECT_EQ(TableApi::bytes_of(request),
            from_hex("03 01 0100000000000000 0100000000000000 67 0400000000000000 "
                     "0100000000000000 70 0500000000000000 01 0200000000000000 7676 "
                     "0100000000000000 64 0600000000000000 00"));
  EXPECT_EQ(encode(pooling::WriteKeys::Reply{7}), from_hex("0700000000000000"));
}

TEST(DirectoryBytes, LeasesAndWatches) {
  EXPECT_EQ(TableApi::bytes_of(pooling::BeginKeyLease()), from_hex("03 02"));
  EXPECT_EQ(encode(pooling::BeginKeyLease::Reply{8}), from_hex("0800000000000000"));
  EXPECT_EQ(TableApi::bytes_of(pooling::EndKeyLease{KeyStore::LeaseId{8}}),
            from_hex("03 03 0800000000000000"));
  EXPECT_EQ(TableApi::bytes_of(pooling::WatchKeys{"w/", 9}),
            from_hex("03 04 0200000000000000 772f 0900000000000000"));
}

TEST(DirectoryBytes, StoredValues) {
  namespace keys = pooling::keys;
  EXPECT_EQ(keys::empty_value(), from_hex("03"));
  EXPECT_EQ(keys::encode_value(keys::VersionNumbers{7, 5}),
            from_hex("03 0700000000000000 0500000000000000"));
  EXPECT_EQ(keys::encode_value(pooling::Epoch{6}), from_hex("03 0600000000000000"));
  EXPECT_EQ(keys::encode_value(uint8_t{0xab}), from_hex("03 ab"));
}

TEST(DirectoryBytes, StoredValuesOfFormatsTwoAndThreeAreRead) {
  using pooling::keys::decode_value;
  EXPECT_EQ(decode_value<uint64_t>(from_hex("02 0600000000000000")), 6);
  EXPECT_EQ(decode_value<uint64_t>(from_hex("03 0600000000000000")), 6);
  EXPECT_ERROR(decode_value<uint64_t>(from_hex("04")), MismatchError, "the other's is 4");
  EXPECT_ERROR(decode_value<uint64_t>(from_hex("03 06")), FormatError, "ends early");
}

}  // namespace
}  // namespace towline::test
