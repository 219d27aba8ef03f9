// These tests check which path a device's memory takes, and what is particular to each path.

#include <towline/storage/memory/pinned_ring.hpp>

#include "support/backend_test.hpp"
#include "support/child.hpp"
#include "support/relay.hpp"
#include "support/rogue_peer.hpp"

namespace towline::test {
namespace {

using ::testing::HasSubstr;

AgentOptions with_gpu_path(const std::string& backend, std::string path) {
  AgentOptions options = options_for(backend);
  options.gpu_path = std::move(path);
  return options;
}

class EachDevicePath : public DeviceTest {};

TEST_P(EachDevicePath, EitherSideMayBeHostDeviceOrBothAndLargerThanTheRing) {
  const std::vector<int64_t> sizes{kRingBytes + 1, 3, 70'001};
  const auto mixed = [&] {
    const TensorSet all = scattered(sizes);
    std::vector<Span> spans(all.memory().spans().begin(), all.memory().spans().end());
    const auto host = Allocation::create(sizes[2]);
    spans[2] = {host->data(), host->size(), host};
    return TensorSet(all.shared_layout(), Memory(std::move(spans)));
  };
  const Agent owner(options_for("tcp"));
  const Agent initiator(options_for("tcp"));
  const Peer peer = initiator.connect(owner.address());
  uint64_t seed = 0;
  for (const auto& [remote, local] : {std::pair(packed(sizes), on_host(packed(sizes))),
                                      {on_host(packed(sizes)), packed(sizes)},
                                      {mixed(), mixed()}}) {
    const Grant grant = owner.expose("w", remote, true);
    fill(remote, ++seed);
    peer.read("w", local).wait();
    EXPECT_TRUE(holds(local, seed));
    fill(local, ++seed);
    peer.write("w", local).wait();
    EXPECT_TRUE(holds(remote, seed));
  }
  const AgentStats stats = initiator.stats();
  EXPECT_EQ(stats.bytes_staged, stats.bytes_read + stats.bytes_written);
  EXPECT_THAT(peer.route(), HasSubstr("; GPU transfers take a pinned ring (tcp cannot reach "));
}

TEST_P(EachDevicePath, OnOneHostAReadAndAWriteAreMapped) {
  Child owner(options_for("shm"));
  ASSERT_EQ(owner.ask("expose w 3000000 1"), "ok");
  const Agent initiator(options_for("shm"));
  const Peer peer = initiator.connect(owner.address());
  const TensorSet local = shaped({3'000'000});
  peer.read("w", local, {.checksum = true}).wait();
  EXPECT_TRUE(holds(local, 1));
  EXPECT_THAT(peer.route(), HasSubstr("GPU transfers take CUDA IPC"));
  peer.write("w", shaped({3'000'000}, 2), {.notice = ""}).wait();
  EXPECT_EQ(owner.ask("holds w 2"), "yes");
  EXPECT_EQ(initiator.stats().bytes_ipc, 6'000'000);
  EXPECT_EQ(initiator.stats().bytes_staged, 0);

  const Prepared read = peer.prepare_read("w", local);
  ASSERT_EQ(owner.ask("revoke w"), "ok");
  ASSERT_EQ(owner.ask("expose w 3000000 3"), "ok");
  read.run().wait();
  EXPECT_TRUE(holds(local, 3));
}

TEST_P(EachDevicePath, EitherSideCanRuleOutMappingAndTheInitiatorCanInsistOnIt) {
  for (const bool by_owner : {false, true}) {
    Child owner(with_gpu_path("shm", by_owner ? "staged" : "auto"));
    ASSERT_EQ(owner.ask("expose w 1000 1"), "ok");
    const Agent initiator(with_gpu_path("shm", by_owner ? "auto" : "staged"));
    const TensorSet local = shaped({1000});
    initiator.connect(owner.address()).read("w", local).wait();
    EXPECT_TRUE(holds(local, 1));
    EXPECT_EQ(initiator.stats().bytes_staged, 1000);

    const Peer insistent = Agent(with_gpu_path("shm", "direct")).connect(owner.address());
    EXPECT_THAT(
        insistent.read("w", local).outcome().message(),
        by_owner ? ::testing::Matcher<std::string>(HasSubstr("gpu_path is direct, but")) : "");
  }
  EXPECT_ERROR(Agent(with_gpu_path("tcp", "fast")), InvalidArgumentError, "not 'fast'");
}

TEST_P(EachDevicePath, PartOfABufferIsMappedOnlyIfItsOwnerAllowsThat) {
  for (const std::string path : {"auto", "any_ipc"}) {
    Child owner(with_gpu_path("shm", path));
    ASSERT_EQ(owner.ask("expose-part w 1000 1"), "ok");
    const Agent reader(options_for("shm"));
    const Peer peer = reader.connect(owner.address());
    const TensorSet local = shaped({1000});
    peer.read("w", local).wait();
    EXPECT_TRUE(holds(local, 1));
    EXPECT_EQ(reader.stats().bytes_ipc, path == "auto" ? 0 : 1000);
    EXPECT_THAT(peer.route(), HasSubstr(path == "auto" ? "would show the rest" : "take CUDA IPC"));
  }
}

ON_EVERY_DEVICE(EachDevicePath);

class Pipelines : public SimulatedTest {
 protected:
  /// A ring has a slot for each of the link's streams, and six for the other stages.
  static constexpr int kStreams = 2;
  static constexpr uint64_t kBulkSlots = kStreams + 6;

  static AgentOptions with_streams() {
    AgentOptions options = options_for("tcp");
    options.streams = kStreams;
    return options;
  }

  const TensorSet remote_ = (use_memory("simulated").check(), shaped({3 * kRingBytes}, 1));
  const TensorSet local_ = shaped({3 * kRingBytes});
  const Agent owner_{options_for("tcp")};
  const Grant grant_ = owner_.expose("w", remote_, true);
  Relay relay_{owner_.address()};
  const Peer peer_ = Agent(with_streams()).connect(relay_.address());
};

TEST_F(Pipelines, TheFirstStepRunsAheadOfTheLinkByTheRingAndNoFurther) {
  const uint64_t before = device().copies;
  relay_.hold(true);
  const Transfer write = peer_.write("w", local_);
  EXPECT_TRUE(eventually([&] { return device().copies == before + kBulkSlots; }));
  EXPECT_ERROR(write.wait(100ms), TimeoutError, "");
  EXPECT_EQ(device().copies, before + kBulkSlots);

  const TensorSet small = shaped({kMiB});
  const Grant other = owner_.expose("small", shaped({kMiB}, 2));
  peer_.read("small", small).wait();
  EXPECT_TRUE(holds(small, 2)) << "an urgent read has a slot of its own";
  relay_.release();
  write.wait();
  EXPECT_TRUE(holds(remote_, 0));
}

TEST_F(Pipelines, ACancelledWriteThatLandsLateHarmsNoLaterTransfer) {
  relay_.hold(true);
  const Transfer write = peer_.write("w", local_);
  EXPECT_TRUE(eventually([&] { return relay_.holds_data(); }));
  write.cancel();
  const TensorSet later = shaped({2 * kRingBytes});
  const TensorSet source = shaped({2 * kRingBytes}, 2);
  const Grant other = owner_.expose("later", later, true);
  const uint64_t before = device().copies;
  const Transfer next = peer_.write("later", source);
  EXPECT_ERROR(next.wait(300ms), TimeoutError, "");
  EXPECT_LT(device().copies - before, kBulkSlots) << "the slot of the held bytes is still taken";
  relay_.release();
  next.wait();
  EXPECT_TRUE(holds(later, 2));
}

TEST_F(Pipelines, AFloodOfUrgentReadsSlowsBulkAndDoesNotStopIt) {
  const Grant other = owner_.expose("pages", shaped({kChunkBytes}, 2));
  const Prepared urgent = peer_.prepare_read("pages", shaped({kChunkBytes}));
  const Prepared bulk = peer_.prepare_read("w", local_);
  std::vector<Transfer> flood;
  while (flood.size() < 3000) flood.push_back(urgent.run());
  bulk.run().wait();
  EXPECT_FALSE(flood.back().done());
  peer_.close();
}

class StagedWrites : public SimulatedTest {};

TEST_F(StagedWrites, ACancelledOneCannotLandOnTheNext) {
  for (const std::string backend : {"shm", "tcp"}) {
    const Agent owner(options_for(backend));
    const TensorSet remote = on_host(shaped({100'000}));
    const Grant grant = owner.expose("w", remote, true);
    Relay relay(owner.address());
    const Peer peer = Agent(options_for(backend)).connect(relay.address());
    peer.write("w", shaped({100'000}, 1)).wait();
    const TensorSet next = shaped({100'000}, 3);

    relay.hold(true);
    const Transfer stale = peer.write("w", shaped({100'000}, 2), {.urgent = false});
    ASSERT_TRUE(eventually([&] { return relay.holds_data(); }));
    stale.cancel();
    const Transfer fresh = peer.write("w", next, {.urgent = true});
    EXPECT_ERROR(fresh.wait(300ms), TimeoutError, "");
    relay.release();
    fresh.wait();
    grant.revoke();
    EXPECT_TRUE(holds(remote, 3)) << backend;
  }
}

class Mappings : public SimulatedTest {};

TEST_F(Mappings, ARevokeDoesNotWaitForTheReadersDeviceToUnmap) {
  Child owner(options_for("shm"));
  ASSERT_EQ(owner.ask("expose w 1000 1"), "ok");
  const Agent reader(options_for("shm"));
  const Peer peer = reader.connect(owner.address());
  const TensorSet local = shaped({1000});
  peer.read("w", local).wait();
  ASSERT_EQ(reader.stats().bytes_ipc, 1000);

  const uint64_t before = device().synchronisations;
  device().busy = true;
  EXPECT_EQ(owner.ask("revoke w"), "ok");
  EXPECT_TRUE(eventually([&] { return device().synchronisations > before; }));
  EXPECT_ERROR(peer.read("w", local).wait(), NotFoundError, "'w'");
  EXPECT_EQ(owner.ask("forget w"), "kept") << "what is still mapped must not be freed";
  device().busy = false;
  EXPECT_TRUE(eventually([&] { return owner.ask("forget w") == "freed"; }));
}

TEST_F(Mappings, AMappedReadCountsOnlyOnceTheTargetHasConfirmedTheLease) {
  Child owner(options_for("shm"));
  ASSERT_EQ(owner.ask("expose w 1000 1"), "ok");
  const Peer peer = Agent(options_for("shm")).connect(owner.address());
  const Prepared prepared = peer.prepare_read("w", shaped({1000}));
  const uint64_t before = device().copies;
  owner.freeze();
  const Transfer read = prepared.run();
  EXPECT_TRUE(eventually([&] { return device().copies > before; }));
  EXPECT_ERROR(read.wait(200ms), TimeoutError, "");
  owner.kill();
  EXPECT_ERROR(read.wait(), ConnectionError, owner.address());
}

class StageRequests : public SimulatedTest {};

TEST_F(StageRequests, TheOwnerRefusesWhatTheGrantDoesNotAllow) {
  const Agent owner(options_for("tcp"));
  const TensorSet memory = shaped({1000}, 1);
  const Grant grant = owner.expose("w", memory);
  RoguePeer rogue(owner);
  const GrantId id = rogue.open("w");
  const auto answer = [&](Direction direction, const towline::Run& run) {
    rogue.say(MessageKind::kStage, Encoder().put(id).put(direction).put(run).take());
    return rogue.hear();
  };
  const auto ring = [&] {
    rogue.say(MessageKind::kRing, Encoder().put(std::string("tcp")).put(id).put(kRingBytes).take());
    return rogue.hear();
  };
  using enum Direction;
  EXPECT_THAT(answer(kRead, {0, 0, 8}), HasSubstr("needs a ring"));
  ring();
  EXPECT_THAT(ring(), HasSubstr("has a ring already"));
  EXPECT_EQ(answer(kRead, {0, kRingBytes - 1000, 500, 2, 500, 500}), "");
  EXPECT_THAT(answer(kWrite, {0, 0, 8}), HasSubstr("read-only"));
  for (const towline::Run& run : {towline::Run{993, 0, 8},
                                  {0, kRingBytes - 7, 8},
                                  {UINT64_MAX - 3, 0, 8},
                                  {0, 0, 500, 2, 501, 500},
                                  {0, 0, 8, 3, uint64_t{1} << 63U, 8}}) {
    EXPECT_THAT(answer(kRead, run), HasSubstr("outside"));
  }
  EXPECT_THAT(answer(kRead, {0, 0, 8, uint64_t{1} << 61U, 0, 0}), HasSubstr("at most"));
  EXPECT_EQ(rogue.slice({id, sockets::SliceOpcode::kRead, 0, 0, {0, 8}}, "", 8), "");
  EXPECT_TRUE(holds(memory, 1));
}

TEST_F(StageRequests, ARingShowsNothingOfItsLastUser) {
  // This borrows every ring that can be idle.
  std::vector<Memory> used(32);
  for (Memory& ring : used) {
    ring = borrow_ring(device());
    *ring.spans()[0].data = std::byte{1};
  }
  used.clear();
  const Agent owner(options_for("tcp"));
  const Grant grant = owner.expose("w", shaped({1000}, 1));
  RoguePeer rogue(owner);
  rogue.say(MessageKind::kRing,
            Encoder().put(std::string("tcp")).put(rogue.open("w")).put(kRingBytes).take());
  const auto ring = Decoder(rogue.hear()).get<GrantId>();
  EXPECT_EQ(rogue.slice({ring, sockets::SliceOpcode::kRead, 0, 0, {0, 1}}, "", 1),
            std::string(1, '\0'));
}

/// These tests run on the guest's NICs, which register a simulated device's memory as they would a
/// GPU's peer memory.
class GpuDirect : public MemoryTest {
 protected:
  void SetUp() override {
    REQUIRE_BACKEND("verbs");
    REQUIRE_MEMORY("gpudirect");
  }
};

TEST_F(GpuDirect, EachSideIsProbedAndTheRouteSaysWhatItTakes) {
  const Location hidden = Location::on(&HostDevice::get());
  const Agent owner(options_for("verbs"));
  const Agent initiator(options_for("verbs"));
  const Peer peer = initiator.connect(owner.address());
  const Grant open = owner.expose("open", shaped({kMiB}, 1), true);
  const Grant closed = owner.expose("closed", shaped({kMiB}, 2).packed(hidden));
  const auto route_of = [&](const std::string& name, const TensorSet& local, uint64_t seed) {
    peer.read(name, local).wait();
    EXPECT_TRUE(holds(local, seed));
    return peer.route();
  };
  const uint64_t flushes = HostDevice::get(HostDevice::kOpenToNics).flushes;
  EXPECT_THAT(route_of("open", shaped({kMiB}), 1),
              HasSubstr("GPUDirect (peer memory) here, GPUDirect there"));
  EXPECT_EQ(HostDevice::get(HostDevice::kOpenToNics).flushes, flushes + 1);
  EXPECT_EQ(initiator.stats().bytes_gpudirect, kMiB);
  peer.write("open", shaped({kMiB}, 1), {.notice = ""}).wait();
  EXPECT_EQ(HostDevice::get(HostDevice::kOpenToNics).flushes, flushes + 2);

  ::testing::internal::CaptureStderr();
  const std::string unreached =
      "a pinned ring (verbs cannot reach simulated:0: there is no dma-buf";
  EXPECT_THAT(route_of("closed", shaped({kMiB}), 2), HasSubstr("here, " + unreached));
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr(unreached));
  EXPECT_THAT(route_of("open", shaped({kMiB}).packed(hidden), 1), HasSubstr("take " + unreached));
  EXPECT_EQ(initiator.stats().bytes_staged, 2 * kMiB);
}

TEST_F(GpuDirect, UcxSaysWhyItCannot) {
  const Agent owner(options_for("ucx"));
  const Grant grant = owner.expose("w", shaped({kMiB}, 1));
  const Peer peer = Agent(options_for("ucx")).connect(owner.address());
  const TensorSet local = shaped({kMiB});
  peer.read("w", local).wait();
  EXPECT_TRUE(holds(local, 1));
  EXPECT_THAT(peer.route(), HasSubstr("a pinned ring (ucx cannot reach simulated:3: "));
}

}  // namespace
}  // namespace towline::test
