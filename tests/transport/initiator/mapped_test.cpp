// These tests cover the paths on one host by which a GPU copies from a mapping of another process's
// memory: reads of shared host memory, writes that the target fetches, and memory from cuMemCreate.

#include <towline/storage/cuda/cuda.hpp>
#include <towline/storage/layout/pinned_mapping.hpp>
#include <towline/transport/control/requests.hpp>

#include "support/backend_test.hpp"
#include "support/child.hpp"
#include "support/rogue_peer.hpp"

namespace towline::test {
namespace {

using ::testing::HasSubstr;

AgentOptions on_shm(std::string gpu_path = "auto") {
  AgentOptions options = options_for("shm");
  options.gpu_path = std::move(gpu_path);
  return options;
}

class SharedHostMemory : public SimulatedTest {};

TEST_F(SharedHostMemory, OnlyTheWindowsThatAreReadArePinnedAndEachOnce) {
  constexpr int64_t kRow = PinnedMapping::kWindowBytes / 16;
  const Agent owner(on_shm());
  const TensorSet shared =
      TensorSet::allocate(Layout({{"t0", View::contiguous({}, {40, kRow})}}), Sharing::kShared);
  const std::span bytes = shared.bytes("t0");
  for (int64_t row = 0; row < 40; ++row) bytes[row * kRow + 7] = static_cast<std::byte>(row);
  const Grant grant = owner.expose("w", shared);
  const Agent reader(on_shm());
  const Peer peer = reader.connect(owner.address());
  const TensorSet local = shaped({3, kRow});
  const uint64_t before = device().pinned_read_only;
  for (const Dims& rows : {Dims{39, 3, 32}, Dims{1, 38, 2}}) {
    peer.read("w", local, {.remote_rows = rows}).wait();
    const TensorSet seen = on_host(local);
    for (int64_t row = 0; row < 3; ++row) {
      EXPECT_EQ(seen.bytes("t0")[row * kRow + 7], static_cast<std::byte>(rows[row]));
    }
    EXPECT_EQ(device().pinned_read_only - before, (16 + 8) * kRow);
  }
  EXPECT_EQ(reader.stats().bytes_staged, 0);
  EXPECT_THAT(peer.route(), HasSubstr("shared memory, pinned where it lies"));

  const uint64_t unpinned = device().synchronisations;
  device().busy = true;
  grant.revoke();
  EXPECT_TRUE(peer.connected()) << "a revoke must not wait for the reader's device to unpin";
  device().busy = false;
  EXPECT_TRUE(eventually([&] { return device().synchronisations - unpinned == 2; }));
}

TEST_F(SharedHostMemory, ADeviceThatCannotPinItTakesTheRingAndTheRouteSaysWhy) {
  Child owner(on_shm());
  ASSERT_EQ(owner.ask("share w 3000000 1"), "ok");
  const Agent reader(on_shm());
  const Peer peer = reader.connect(owner.address());
  const TensorSet local = shaped({3'000'000});
  device().can_pin_read_only = false;
  peer.read("w", local).wait();
  device().can_pin_read_only = true;
  EXPECT_TRUE(holds(local, 1));
  EXPECT_EQ(reader.stats().bytes_staged, 3'000'000);
  EXPECT_THAT(peer.route(), HasSubstr("cannot pin a read-only mapping"));
}

class FetchedWrite : public DeviceTest {};

TEST_P(FetchedWrite, ItShowsTheTargetNoMoreThanItSendsUnlessTheWriterAllowsThat) {
  Child owner(on_shm());
  ASSERT_EQ(owner.ask("expose w 8192 0"), "ok");
  const TensorSet larger = shaped({3 * 8192});
  Span part = larger.memory().spans()[0];
  part.size = 8192;
  const TensorSet source(shaped({8192}).shared_layout(), Memory(std::vector{part}));
  uint64_t seed = 0;
  for (const std::string path : {"auto", "any_ipc"}) {
    const Agent writer(on_shm(path));
    const Peer peer = writer.connect(owner.address());
    fill(source, ++seed);
    peer.write("w", source, {.notice = ""}).wait();
    EXPECT_EQ(owner.ask(text("holds w ", seed)), "yes");
    EXPECT_EQ(writer.stats().bytes_ipc, path == "auto" ? 0 : 8192);
    EXPECT_THAT(peer.route(), HasSubstr(path == "auto" ? "would show the rest" : "peer copying"));

    const uint64_t mapped = writer.stats().bytes_ipc;
    peer.write("w", larger, {.remote_rows = Dims{1}, .local_rows = Dims{5}}).wait();
    EXPECT_EQ(writer.stats().bytes_ipc - mapped, path == "auto" ? 0 : 1) << "some rows of a buffer";
  }
}

TEST_P(FetchedWrite, ABufferOfWhichNothingIsSentIsNotShown) {
  Child owner(on_shm());
  ASSERT_EQ(owner.ask("expose w 8192 0"), "ok");
  const Agent writer(on_shm());
  Plan first_only;
  first_only.add({0, 0, 8192});
  writer.connect(owner.address())
      .write_planned("w", {scattered({8192, 8192}).memory(), first_only})
      .wait();
  EXPECT_EQ(writer.stats().bytes_staged, 8192);
}

TEST_P(FetchedWrite, ATargetThatCannotMapTheSourceGetsItThroughTheRings) {
  // CUDA does not open a process's own handles.
  const Agent owner(on_shm());
  const TensorSet remote = shaped({100'000});
  const Grant grant = owner.expose("w", remote, true);
  const Agent writer(on_shm());
  const Peer peer = writer.connect(owner.address());
  peer.write("w", shaped({100'000}, 1)).wait();
  EXPECT_TRUE(holds(remote, 1));
  EXPECT_EQ(writer.stats().bytes_staged, 100'000);
  EXPECT_THAT(peer.route(), HasSubstr("the peer cannot map this side's memory"));
  const Peer insistent = Agent(on_shm("direct")).connect(owner.address());
  EXPECT_ERROR(insistent.write("w", shaped({100'000})).wait(), ResourceError, "gpu_path is direct");
}

TEST_P(FetchedWrite, AFrozenTargetDoesNotFetchFromABufferThatHasBeenReused) {
  Child owner(on_shm());
  ASSERT_EQ(owner.ask("expose w 100000 0"), "ok");
  const Agent writer(on_shm());
  const Peer peer = writer.connect(owner.address());
  const TensorSet source = shaped({100'000}, 1);
  peer.write("w", source).wait();
  owner.freeze();
  const Transfer late = peer.write("w", source);
  EXPECT_ERROR(late.wait(200ms), TimeoutError, "");
  peer.close();
  EXPECT_FALSE(late.outcome().ok());
  fill(source, 2);
  owner.thaw();
  ASSERT_EQ(owner.ask("expose other 1 0"), "ok");
  const Peer again = writer.connect(owner.address());
  again.write("other", on_host(shaped({1})), {.notice = ""}).wait();
  ASSERT_EQ(owner.ask("revoke w"), "ok");
  EXPECT_EQ(owner.ask("holds w 1"), "yes");
}

ON_EVERY_DEVICE(FetchedWrite);

class FetchRequests : public SimulatedTest {};

TEST_F(FetchRequests, ASourceIsFreedOnlyOnceTheTargetHasUnmappedIt) {
  Child owner(on_shm());
  ASSERT_EQ(owner.ask("expose w 8192 0"), "ok");
  const Peer peer = Agent(on_shm()).connect(owner.address());
  std::optional source = shaped({8192}, 1);
  peer.write("w", *source).wait();
  const std::weak_ptr<const void> memory = source->memory().spans()[0].owner->keeper();
  owner.freeze();
  source.reset();
  EXPECT_FALSE(memory.expired());
  owner.thaw();
  EXPECT_TRUE(eventually([&] { return memory.expired(); }));
  EXPECT_TRUE(peer.connected());
}

TEST_F(FetchRequests, OnlyAPeerOnThisHostMayAskAndOnlyWithinAWritableGrant) {
  const Agent owner(options_for("tcp"));
  const Grant grant = owner.expose("w", shaped({1000}), true);
  RoguePeer rogue(owner);
  rogue.say(MessageKind::kFetchWrite, encode(FetchWriteRequest{rogue.open("w"), "", {{0, 0, 8}}}));
  EXPECT_THAT(rogue.hear(), HasSubstr("maps no peer's GPU memory"));

  const TargetLease writable{shaped({1000}).memory(), true, {}};
  const auto plan = [](const TargetLease& lease, const towline::Run& run) {
    return FetchWriteRequest{{}, "", {run}}.to_plan(lease);
  };
  EXPECT_EQ(plan(writable, {0, 992, 8}).nbytes(), 8);
  EXPECT_ERROR(plan(writable, {0, 993, 8}), AccessError, "outside the grant");
  EXPECT_ERROR(plan(writable, {0, 0, 1000, kMiB}), FormatError, "at most");
  EXPECT_ERROR(plan({writable.memory, false, {}}, {0, 0, 8}), AccessError, "read-only");
}

class CreatedMemory : public MemoryTest {
 protected:
  static constexpr uint64_t kSize = 6 * kMiB;

  void SetUp() override { REQUIRE_MEMORY("standin"); }
};

TEST_F(CreatedMemory, ItIsReadAndWrittenThroughMappingsThatAreMadeOnce) {
  Child owner(on_shm());
  ASSERT_EQ(owner.ask(text("expose-created w ", kSize, " 1")), "ok");
  const Agent initiator(on_shm());
  const Peer peer = initiator.connect(owner.address());
  const TensorSet local = created(kSize, 0);
  const uint64_t imports = driver_controls().imports;
  for (const uint64_t seed : {1, 2}) {
    peer.read("w", local).wait();
    EXPECT_TRUE(holds(local, seed));
    fill(local, seed + 1);
    peer.write("w", local, {.notice = ""}).wait();
    EXPECT_EQ(owner.ask(text("holds w ", seed + 1)), "yes");
  }
  EXPECT_EQ(driver_controls().imports - imports, 3);
  EXPECT_EQ(initiator.stats().bytes_ipc, 4 * kSize);
  EXPECT_EQ(initiator.stats().bytes_staged, 0);
}

TEST_F(CreatedMemory, AWriteAfterItsAddressWasRemappedSendsTheNewBytes) {
  Child owner(on_shm());
  ASSERT_EQ(owner.ask(text("expose w ", kSize, " 0")), "ok");
  const Agent writer(on_shm());
  const Peer peer = writer.connect(owner.address());
  const TensorSet old = created(kSize, 1);
  peer.write("w", old).wait();
  const Region region = old.memory().spans()[0].region();
  driver_controls().replace_mapping(region.start + 2 * kMiB);
  const TensorSet fresh(old.shared_layout(), Memory(cuda::adopt(0, region, nullptr)));
  fill(fresh, 2);
  peer.write("w", fresh, {.notice = ""}).wait();
  EXPECT_EQ(owner.ask("holds w 2"), "yes");
  EXPECT_EQ(writer.stats().bytes_staged, 0);
}

TEST_F(CreatedMemory, WhatCannotBeExportedOrIsOnlyPartlySentTakesTheRings) {
  Child owner(on_shm());
  const Agent writer(on_shm());
  const Peer peer = writer.connect(owner.address());
  for (const bool is_exportable : {false, true}) {
    const uint64_t size = is_exportable ? kSize - 512 : kSize;
    ASSERT_EQ(owner.ask(text("expose w", size, ' ', size, " 0")), "ok");
    peer.write(text("w", size), created(size, 1, is_exportable), {.notice = ""}).wait();
    EXPECT_EQ(owner.ask(text("holds w", size, " 1")), "yes");
    EXPECT_THAT(peer.route(), HasSubstr(is_exportable ? "show the rest" : "cannot be shared"));
  }
  EXPECT_EQ(writer.stats().bytes_ipc, 0);
}

}  // namespace
}  // namespace towline::test
