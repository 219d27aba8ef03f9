// These tests hold the bytes of each backend's messages, which peers of other builds rely on.

#include <numeric>

#include <towline/transport/backends/shm/wire.hpp>
#include <towline/transport/backends/socket/wire.hpp>
#include <towline/transport/backends/ucx/wire.hpp>
#include <towline/transport/backends/verbs/wire.hpp>

#include "support/expect.hpp"
#include "support/hex.hpp"

namespace towline::test {
namespace {

std::array<uint8_t, 16> gid_counting_from(uint8_t first) {
  std::array<uint8_t, 16> bytes{};
  std::iota(bytes.begin(), bytes.end(), first);
  return bytes;
}

KeyWindows two_windows() {
  return {{.address = 1, .size = 2, .key = 3}, {.address = 4, .size = 5, .key = 6}};
}

verbs::QueuePairAddress urgent_pair() {
  return {.gid = gid_counting_from(0x10),
          .qp_number = 2,
          .first_psn = 3,
          .lid = 4,
          .ethernet = 1,
          .mtu = 5,
          .max_reads = 6};
}

verbs::QueuePairAddress bulk_pair() { return {gid_counting_from(0x20), 7, 8, 9, 0, 10, 11}; }

TEST(BackendBytes, ASliceHeaderAsItLiesInMemory) {
  const sockets::SliceHeader header{
      .grant = GrantId{9}, .opcode = sockets::kFetch, .sources = 3, .more = 4, .first = {5, 6}};
  EXPECT_EQ(std::string(reinterpret_cast<const char*>(&header), sizeof header),
            from_hex("0900000000000000 0200 0300 04000000 0500000000000000 0600000000000000"));
}

TEST(BackendBytes, OpcodesAndAcknowledgements) {
  using enum sockets::SliceOpcode;
  using enum sockets::Acknowledgement;
  EXPECT_EQ(encode(kRead, kWrite, kFetch, kSplicedRead, kConfirmLease),
            from_hex("0000 0100 0200 0300 0400"));
  EXPECT_EQ(encode(kDone, kUnable, kDenied), from_hex("01 02 03"));
}

TEST(BackendBytes, ShmOfferAndAnswer) {
  expect_encoding(shm::ShmOffer{.name = SocketName{1}, .streams = 2, .sample = 3},
                  "0100000000000000 0200000000000000 0300000000000000");
  expect_encoding(shm::ShmAnswer{.label = 4, .fetches = 1, .sample = 6},
                  "0400000000000000 0100000000000000 0600000000000000");
}

TEST(BackendBytes, ShmKeysWithoutAndWithALabel) {
  shm::ShmKeys keys{.windows = {two_windows()}, .files = {{Region{10, 11}}}, .label = {}};
  expect_encoding(keys,
                  "3000000000000000 0100000000000000 0200000000000000 0300000000000000"
                  "0400000000000000 0500000000000000 0600000000000000 1000000000000000"
                  "0a00000000000000 0b00000000000000");
  keys.label.emplace(12);
  expect_encoding(keys,
                  "3000000000000000 0100000000000000 0200000000000000 0300000000000000"
                  "0400000000000000 0500000000000000 0600000000000000 1000000000000000"
                  "0a00000000000000 0b00000000000000 0c00000000000000");
}

TEST(BackendBytes, RailOffer) {
  expect_encoding(verbs::RailOffer{.gid = gid_counting_from(0x30),
                                   .gid_type = verbs::Gid::Type::kRoceV2,
                                   .urgent = {urgent_pair()},
                                   .bulk = {bulk_pair()}},
                  "303132333435363738393a3b3c3d3e3f 02 2000000000000000"
                  "101112131415161718191a1b1c1d1e1f 02000000 03000000 0400 0100 0500 0600"
                  "2000000000000000 202122232425262728292a2b2c2d2e2f 07000000 08000000"
                  "0900 0000 0a00 0b00");
}

TEST(BackendBytes, RailAnswer) {
  expect_encoding(
      verbs::RailAnswer{.port_index = 12, .urgent = {urgent_pair()}, .bulk = {bulk_pair()}},
      "0c000000 2000000000000000 101112131415161718191a1b1c1d1e1f 02000000"
      "03000000 0400 0100 0500 0600 2000000000000000"
      "202122232425262728292a2b2c2d2e2f 07000000 08000000 0900 0000 0a00 0b00");
}

TEST(BackendBytes, VerbsKeysWithAPortThatHasBrokenDown) {
  verbs::VerbsKeys keys(3);
  keys[0].value = two_windows();
  keys[2].value.push_back({7, 8, 9});
  expect_encoding(keys,
                  "3000000000000000 0100000000000000 0200000000000000 0300000000000000"
                  "0400000000000000 0500000000000000 0600000000000000 0000000000000000"
                  "1800000000000000 0700000000000000 0800000000000000 0900000000000000");
}

TEST(BackendBytes, UcxKeysAndAnswer) {
  expect_encoding(ucx::UcxKeys{.windows = {two_windows()}, .packed = {"ab", "c"}},
                  "3000000000000000 0100000000000000 0200000000000000 0300000000000000"
                  "0400000000000000 0500000000000000 0600000000000000 0200000000000000"
                  "6162 0100000000000000 63");
  expect_encoding(ucx::UcxAnswer{.worker_address = "worker", .probe_keys = "keys"},
                  "0600000000000000 776f726b6572 0400000000000000 6b657973");
}

TEST(BackendKeys, WindowsThatCannotServeTheGrantAreRefused) {
  EXPECT_EQ(RemoteKeys(two_windows(), 7).at(3).address, 5);
  EXPECT_ERROR(RemoteKeys(two_windows(), 8), FormatError, "do not cover");
  EXPECT_ERROR(RemoteKeys({KeyWindow{1, 0, 1}}, 0), FormatError, "damaged");
  EXPECT_ERROR(ucx::UcxGrantKeys({{two_windows()}, {"ab"}}, 7), FormatError, "damaged");
}

}  // namespace
}  // namespace towline::test
