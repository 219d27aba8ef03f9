// These tests cover what an operator uses on a node: progress, the monitor, draining and the
// doctor.

#include <towline/engine/pool/monitor.hpp>
#include <towline/engine/pool/pool.hpp>
#include <towline/transport/diagnosis.hpp>
#include <towline/transport/io/client_socket.hpp>

#include "support/backend_test.hpp"

namespace towline::test {
namespace {

using ::testing::HasSubstr;

const AgentOptions kOnTcp{.backend = "tcp", .token = "test"};

std::string http_get(const NodeMonitor& monitor, std::string_view path) {
  ClientSocket socket(Address::parse(monitor.address()), std::chrono::seconds(60));
  const std::string request = text("GET ", path, " HTTP/1.1\r\n\r\n");
  socket.send(std::as_bytes(std::span(request)));
  std::string reply;
  const Status ended = attempt([&] {
    for (std::array<char, 256> part{};;) {
      reply.append(part.data(), socket.receive_some(std::as_writable_bytes(std::span(part))));
    }
  });
  EXPECT_EQ(ended.code(), Code::kConnection);
  return reply;
}

TEST(NodeInService, ProgressCountsEachByteOnceOverSeveralSteps) {
  const PoolNode node(kOnTcp);
  const Pool pool(node.address(), kOnTcp);
  constexpr uint64_t kBytes = 70 * kMiB;
  const auto sent = std::make_shared<Progress>();
  pool.publish("m", shaped({kBytes}, 1), {.checksum = true, .progress = sent});
  EXPECT_EQ(pool.agent().stats().transfers_done, 2);
  const auto received = std::make_shared<Progress>();
  const TensorSet copy = shaped({kBytes});
  pool.open("m")->read(copy, {}, {.checksum = true, .progress = received}).wait();
  EXPECT_TRUE(holds(copy, 1));
  EXPECT_EQ(pool.agent().stats().transfers_done, 4);
  for (const auto& progress : {sent, received}) {
    EXPECT_EQ(progress->total, kBytes);
    EXPECT_EQ(progress->done, kBytes);
  }
}

TEST(NodeInService, ItDrainsOnceItsLastPinHasGone) {
  PoolNode node(kOnTcp);
  const NodeMonitor monitor(node, "127.0.0.1:0");
  const Pool pool(node.address(), kOnTcp);
  pool.publish("m", shaped({kMiB}, 1));
  EXPECT_THAT(http_get(monitor, "/health"), HasSubstr("200 OK"));
  EXPECT_THAT(http_get(monitor, "/metrics"), HasSubstr("{name=\"m\"} 1048576\n"));

  auto pinned = pool.open("m");
  EXPECT_FALSE(node.drain(std::chrono::milliseconds(200)));
  EXPECT_THAT(http_get(monitor, "/health"), HasSubstr("503 Service Unavailable"));
  EXPECT_THROW(pool.publish("m", shaped({kMiB}, 2)), Error);
  EXPECT_THROW(node.adopt("m", shaped({kMiB}, 2)), ConnectionError);
  EXPECT_TRUE(holds(pinned->pull(), 1));
  pinned = nullptr;
  EXPECT_TRUE(node.drain(std::chrono::seconds(60)));
}

TEST(NodeInService, TheDoctorFindsNoProblemWithItOrThisHost) {
  const PoolNode node(kOnTcp);
  for (const Findings& found : {diagnose_host(kOnTcp), diagnose_path(node.address(), kOnTcp)}) {
    EXPECT_FALSE(found.empty());
    for (const Finding& each : found)
      EXPECT_NE(each.verdict, Finding::Verdict::kProblem) << each.what;
  }
}

}  // namespace
}  // namespace towline::test
