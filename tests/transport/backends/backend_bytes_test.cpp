// These tests hold the bytes of each backend's messages, which peers of other builds rely on.

#include <numeric>

#include <towline/transport/backends/shm/wire.hpp>
#include <towline/transport/backends/socket/wire.hpp>
#include <towline/transport/backends/ucx/wire.hpp>
#include <towline/transport/backends/verbs/keys.hpp>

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

verbs::PortState roce_port() {
  return {.device = "a",
          .number = 1,
          .bus_id = "b",
          .ethernet = true,
          .problem = "",
          .gid = {3, verbs::Gid::Type::kRoceV2, gid_counting_from(0x10)},
          .prefix_bits = 120,
          .lid = 4,
          .manager_lid = 5,
          .needs_global_route = true,
          .mtu = 6,
          .max_reads = 7,
          .rate = 8,
          .bond_members = 2,
          .traffic_class = 106,
          .service_level = 9,
          .partitions = {{10, 0x8001}}};
}

constexpr const char* kRocePort =
    "5000000000000000 0100000000000000 61 01 0100000000000000 62 01 0000000000000000"
    "03000000 02 101112131415161718191a1b1c1d1e1f 78 0400 0500 01 06 07 0800000000000000"
    "02 6a 09 0100000000000000 0a00 0180";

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

TEST(BackendBytes, PortTable) {
  expect_encoding(verbs::PortTable{.listed = true, .ports = {{roce_port()}}},
                  text("01 0100000000000000", kRocePort));
}

TEST(BackendBytes, RailOfferWithItsEnd) {
  expect_encoding(
      verbs::RailOffer{
          .target_port = 11, .partition = 12, .end = {{roce_port()}, {{1, 2}, {3, 4}}}},
      text("0b000000 0c00", kRocePort, "0200000000000000 01000000 02000000 03000000 04000000"));
}

TEST(BackendBytes, VerbsKeysWithAPortThatHasBrokenDown) {
  verbs::VerbsKeys keys{{{7, {0, 2, 4}}}, Trailing<Nested<KeyWindows>>(3)};
  keys.ports[0].value = two_windows();
  keys.ports[2].value.push_back({7, 8, 9});
  expect_encoding(keys,
                  "0100000000000000 0700000000000000 0300000000000000 00 02 04"
                  "3000000000000000 0100000000000000 0200000000000000 0300000000000000"
                  "0400000000000000 0500000000000000 0600000000000000 0000000000000000"
                  "1800000000000000 0700000000000000 0800000000000000 0900000000000000");
  EXPECT_EQ(verbs::GrantKeys::parse(encode(keys), 7).zones[0].costs,
            (PortCosts{0, kUnreachable, 4}));
  keys.zones[0].end = 6;
  EXPECT_ERROR(verbs::GrantKeys::parse(encode(keys), 7), FormatError, "zones do not fit");
  keys.zones[0] = {7, {0, 2}};
  EXPECT_ERROR(verbs::GrantKeys::parse(encode(keys), 7), FormatError, "zones do not fit");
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
