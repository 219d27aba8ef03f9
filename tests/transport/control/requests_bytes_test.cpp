// These tests pin the bytes of the control channel's messages, which docs/wire.md describes.

#include <towline/storage/layout/chunk.hpp>
#include <towline/transport/control/handshake.hpp>
#include <towline/transport/control/requests.hpp>
#include <towline/transport/control/shared_buffers.hpp>

#include "support/expect.hpp"
#include "support/hex.hpp"

namespace towline::test {
namespace {

constexpr GrantId kSampleGrant{0x0102030405060708};

template <class Request>
void expect_request(const Request& request, uint32_t kind, std::string_view hex) {
  EXPECT_EQ(static_cast<uint32_t>(Request::kKind), kind);
  expect_encoding(request, hex);
}

TEST(ControlBytes, Requests) {
  expect_request(LinkRequest{"tcp", 7, "offer"}, 3,
                 "0300000000000000 746370 07000000 0500000000000000 6f66666572");
  expect_request(FenceRequest{"tcp", 7}, 4, "0300000000000000 746370 07000000 0000000000000000");
  expect_request(OpenGrantRequest{"tcp", "kv"}, 5, "0300000000000000 746370 0200000000000000 6b76");
  expect_request(ChecksumRequest{kSampleGrant, 9, {{1, 2}, {3, 4}}}, 6,
                 "0807060504030201 0900000000000000 0100000000000000 0200000000000000 "
                 "0300000000000000 0400000000000000");
  expect_request(NoticeRequest{{"done"}}, 7, "646f6e65");
  expect_request(CallRequest{"pool", "ask"}, 8,
                 "0400000000000000 706f6f6c 0300000000000000 61736b");
  expect_request(RingRequest{"tcp", kSampleGrant, 9}, 13,
                 "0300000000000000 746370 0807060504030201 0900000000000000");
  expect_request(UnmapSourceRequest{"ab"}, 17, "0200000000000000 6162");
  expect_request(FetchWriteRequest{kSampleGrant, "ab", {towline::Run{2, 3, 4, 5, 6, 7}}}, 16,
                 "0807060504030201 0200000000000000 6162 0200000000000000 0300000000000000 "
                 "0400000000000000 0500000000000000 0600000000000000 0700000000000000");
  expect_request(StageRequest{kSampleGrant, Direction::kWrite, {towline::Run{2, 3, 4, 5, 6, 7}}},
                 14,
                 "0807060504030201 01 0200000000000000 0300000000000000 0400000000000000 "
                 "0500000000000000 0600000000000000 0700000000000000");
}

TEST(ControlBytes, Leases) {
  expect_encoding(LeaseReply{kSampleGrant, true, "layout", "keys", {}},
                  "0807060504030201 01 0600000000000000 6c61796f7574 0400000000000000 6b657973");
  expect_encoding(
      LeaseReply{kSampleGrant, true, "layout", "", ReachabilityReply{"why", "list", false, true}},
      "0807060504030201 01 0600000000000000 6c61796f7574 0000000000000000 0300000000000000 "
      "776879 0400000000000000 6c697374 00 01");
  SharedBufferList list;
  list.buffers.value = {{"ab", 300}, {"c", 400}};
  list.parts.push_back({1, {8, 128}});
  expect_encoding(list,
                  "2300000000000000 0200000000000000 6162 2c01000000000000 0100000000000000 63 "
                  "9001000000000000 0100000000000000 0800000000000000 8000000000000000");
}

TEST(ControlBytes, AProofSignsTheSideBothGreetingsAndTheSession) {
  constexpr auto kMagic = std::to_array("TOWLINE");
  const Handshake handshake{{kMagic, 2, {3}}, {kMagic, 2, {4}}};
  expect_encoding(handshake.prove(HandshakeSide::kListener, SessionId{5}, "t").mac,
                  "aa59b0db5eb7486c3daf1c123f593289f059f1f7e64b52282e501ab1e60d1b6c");
}

TEST(ControlBytes, AStageRequestWithTooManyRunsIsRefusedWithoutReadingThemAll) {
  const auto with_runs = [](size_t count) {
    const std::vector runs(count, towline::Run{0, 0, 1});
    return StageRequest::decode_bounded(encode(StageRequest{kSampleGrant, Direction::kRead, runs}));
  };
  EXPECT_EQ(with_runs(Chunk::kMaxRuns).to_plan().nbytes(), Chunk::kMaxRuns);
  const StageRequest excessive = with_runs(2 * Chunk::kMaxRuns);
  EXPECT_EQ(excessive.runs.size(), Chunk::kMaxRuns + 1);
  EXPECT_ERROR(excessive.to_plan(), FormatError, "at most 8192 runs");
}

}  // namespace
}  // namespace towline::test
