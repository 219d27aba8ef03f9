// These tests cover what the tcp backend adds: the owner itself refuses requests outside a live
// grant.

#include <towline/common/log.hpp>
#include <towline/transport/backends/socket/splice_pipe.hpp>

#include "support/rogue_peer.hpp"

namespace towline::test {
namespace {

using enum sockets::SliceOpcode;

class TcpOwner : public ::testing::Test {
 protected:
  void expect_refused(const sockets::SliceHeader& header, const std::string& reason) {
    EXPECT_EQ(rogue_.slice(header, std::string(header.opcode == kWrite ? 8 : 0, 'x'), 1), "");
    EXPECT_THAT(rogue_.hear(), ::testing::HasSubstr(reason));
    EXPECT_TRUE(holds(memory_, 1));
  }

  Agent owner_{options_for("tcp")};
  TensorSet memory_ = shaped({100}, 1);
  Grant grant_ = owner_.expose("w", memory_);
  RoguePeer rogue_{owner_};
};

TEST_F(TcpOwner, ServesAGoodSlice) {
  const std::string answer = rogue_.slice({rogue_.open("w"), kRead, 0, 0, {92, 8}}, "", 8);
  EXPECT_TRUE(std::ranges::equal(std::as_bytes(std::span(answer)), memory_.bytes("t0").last(8)));
}

TEST_F(TcpOwner, LogsEachSliceThatItServes) {
  const GrantId id = rogue_.open("w");
  ::testing::internal::CaptureStderr();
  set_debug_log(true);
  rogue_.slice({id, kRead, 0, 0, {92, 8}}, "", 8);
  set_debug_log(false);
  EXPECT_THAT(::testing::internal::GetCapturedStderr(),
              ::testing::ContainsRegex(
                  text("peer .*: reads 8 bytes of grant ", static_cast<uint64_t>(id))));
}

TEST_F(TcpOwner, RefusesAGrantThatWasNotOpened) {
  expect_refused({GrantId{1}, kRead, 0, 0, {0, 8}}, "does not hold");
}

TEST_F(TcpOwner, RefusesBytesPastTheEnd) {
  expect_refused({rogue_.open("w"), kRead, 0, 0, {93, 8}}, "outside the grant");
}

TEST_F(TcpOwner, RefusesASizeThatWrapsAround) {
  expect_refused({rogue_.open("w"), kRead, 0, 0, {8, UINT64_MAX}}, "outside the grant");
}

TEST_F(TcpOwner, RefusesAWriteToAReadOnlyGrant) {
  expect_refused({rogue_.open("w"), kWrite, 0, 0, {0, 8}}, "read-only");
}

TEST_F(TcpOwner, RefusesTooManyRegions) {
  expect_refused({rogue_.open("w"), kRead, 0, UINT32_MAX, {0, 8}}, "does not allow");
}

TEST_F(TcpOwner, RefusesToFetchFromAnotherHost) {
  expect_refused({rogue_.open("w"), kFetch, 1, 0, {0, 8}}, "does not allow");
}

TEST_F(TcpOwner, RefusesAChecksumOfBytesPastTheEnd) {
  rogue_.say(MessageKind::kAudit,
             Encoder().put(rogue_.open("w")).put(uint64_t{0}).put(Region{93, 8}).take());
  EXPECT_THAT(rogue_.hear(), ::testing::HasSubstr("outside the grant"));
}

TEST_F(TcpOwner, ConfirmsOnlyALeaseThatIsStillHeld) {
  const GrantId id = rogue_.open("w");
  EXPECT_EQ(rogue_.slice({id, kConfirmLease, 0, 0, {}}, "", 1), "\1");
  rogue_.say(MessageKind::kRelease, "");
  rogue_.say(MessageKind::kNotice, "");
  rogue_.hear();
  expect_refused({id, kConfirmLease, 0, 0, {}}, "does not hold");
}

TEST_F(TcpOwner, FencesAPeerThatIgnoresARecall) {
  const GrantId id = rogue_.open("w");
  grant_.revoke();
  EXPECT_EQ(rogue_.slice({id, kRead, 0, 0, {0, 8}}, "", 8), "");
}

TEST_F(TcpOwner, AFenceDropsTheSplicedPagesThatAreQueuedThoughAChildSharesTheSocket) {
  const Grant large = owner_.expose("large", shaped({32 * kMiB}, 2));
  ASSERT_EQ(rogue_.slice({rogue_.open("large"), kSplicedRead, 0, 0, {0, 32 * kMiB}}, "", 1).size(),
            1);
  constexpr int kFirstCopy = 256;
  std::array<Descriptor, kFirstCopy> as_after_a_fork;
  for (int number = 0; number < kFirstCopy; ++number) {
    as_after_a_fork.at(number) = Descriptor(::fcntl(number, F_DUPFD_CLOEXEC, kFirstCopy));
  }
  large.revoke();
  EXPECT_TRUE(rogue_.stream_was_reset());
}

TEST(SplicePipe, TakesWholePagesAndLeavesRowsThatStraddleTwo) {
  std::array<int, 2> ends{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
  const std::array sockets{Descriptor(ends[0]), Descriptor(ends[1])};
  const auto memory = Allocation::create(2 * page_size());
  const auto send_row = [&](uint64_t start) {
    const iovec row{memory->data() + start, 4 * kKiB};
    return sockets::SplicePipe().send(sockets[0].get(), {&row, 1}, row.iov_len);
  };
  EXPECT_EQ(send_row(0), 4096);
  EXPECT_EQ(send_row(page_size() - 64), 0);
}

}  // namespace
}  // namespace towline::test
