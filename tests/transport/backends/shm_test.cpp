// These tests cover what the shm backend adds: mappings, and working without ptrace.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <fstream>

#include <towline/common/local_socket.hpp>
#include <towline/engine/pool/node.hpp>
#include <towline/engine/pool/pool.hpp>
#include <towline/transport/backends/shm/peer_process.hpp>

#include "support/backend_test.hpp"
#include "support/child.hpp"

namespace towline::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::UnorderedElementsAre;

/// Returns the permissions of each mapping of Towline's shared memory in this process.
std::vector<std::string> shared_mappings() {
  std::vector<std::string> rights;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:towline") != std::string::npos) {
      rights.push_back(line.substr(line.find(' ') + 1, 4));
    }
  }
  return rights;
}

TEST(Shm, AutoPicksItOnOneHost) {
  Child owner(options_for("auto"));
  const Peer peer = Agent(options_for("auto")).connect(owner.address());
  EXPECT_EQ(peer.backend(), "shm");
  EXPECT_THAT(peer.route(), ::testing::StartsWith("shm, "));
}

TEST(Shm, AnotherHostIsNamedAsSuch) {
  EXPECT_ERROR(connect_to(SocketName{1}), NotFoundError, "not on one host");
}

TEST(Shm, SharedMemoryIsMappedReadOnlyUntilItIsRevoked) {
  Child owner(options_for("shm"));
  ASSERT_EQ(owner.ask("share w 3000000 1"), "ok");
  const Peer peer =
      without_ptrace([&] { return Agent(options_for("shm")).connect(owner.address()); });
  const TensorSet local = shaped({3'000'000});
  peer.read("w", local).wait();
  EXPECT_THAT(shared_mappings(), ElementsAre("r--s"));

  fill(local, 2);
  peer.write("w", local).wait();
  owner.freeze();
  fill(local, 0);
  peer.read("w", local).wait(30s);
  EXPECT_TRUE(holds(local, 2)) << "neither the owner nor ptrace had a part in this read";
  owner.thaw();
  ASSERT_EQ(owner.ask("revoke w"), "ok");
  EXPECT_TRUE(eventually([] { return shared_mappings().empty(); }));
}

TEST(Shm, NoOneElseCanWriteOrShrinkSharedMemory) {
  const auto memory = Allocation::create(kMiB, Sharing::kShared);
  const Descriptor again(::open(text("/proc/self/fd/", memory->file().get()).c_str(), O_RDWR));
  ASSERT_TRUE(again);
  EXPECT_EQ(::mmap(nullptr, kMiB, PROT_WRITE, MAP_SHARED, again.get(), 0), MAP_FAILED);
  EXPECT_EQ(::write(again.get(), "x", 1), -1);
  EXPECT_EQ(::ftruncate(again.get(), 0), -1);
}

TEST(Shm, AGrantMayMixSharedAndOrdinaryMemoryInMoreFilesThanCanBeSent) {
  const std::vector<int64_t> sizes(300, 5000);
  std::vector<Span> spans;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const auto owner = Allocation::create(5000, i % 2 == 0 ? Sharing::kShared : Sharing::kPrivate);
    spans.push_back({owner->data() + 100, 4900, owner});
    spans.push_back({owner->data(), 100, owner});
  }
  const TensorSet local = scattered(sizes);
  const TensorSet remote(local.shared_layout(), Memory(std::move(spans)));
  scattered(sizes, 1).copy_to(remote);
  const Agent owner(options_for("shm"));
  const Grant grant = owner.expose("w", remote);
  const Peer peer = Agent(options_for("shm")).connect(owner.address());
  peer.read("w", local).wait();
  EXPECT_TRUE(holds(local, 1));
  EXPECT_EQ(std::ranges::count(shared_mappings(), "r--s"), DescriptorMessage::kMaxDescriptors);
}

TEST(Shm, SharedMemoryIsNotMappedUnlessAllOfItIsGranted) {
  const auto shared = Allocation::create(8192, Sharing::kShared);
  const TensorSet local = shaped({4096});
  const TensorSet part(local.shared_layout(),
                       Memory(std::vector<Span>{{shared->data(), 4096, shared}}));
  fill(part, 1);
  const View ends{{}, {2, 100}, {8092, 1}};
  const Agent owner(options_for("shm"));
  const Grant first = owner.expose("part", part);
  const Grant second = owner.expose(
      "ends",
      {std::make_shared<const Layout>(std::vector<Layout::Entry>{{"t0", ends}}), Memory(shared)});
  const Peer peer = Agent(options_for("shm")).connect(owner.address());
  peer.read("part", local).wait();
  peer.read("ends", shaped({2, 100})).wait();
  EXPECT_TRUE(holds(local, 1));
  EXPECT_THAT(shared_mappings(), ElementsAre("rw-s"));
}

TEST(Shm, AnArenaIsMappedOnceEachOfItsTensorsIsGranted) {
  const TensorSet arena = scattered({1000, 3, 70}, 1).packed(Sharing::kShared);
  const Span whole = arena.memory().spans()[0];
  const Agent owner(options_for("shm"));
  const Peer peer = Agent(options_for("shm")).connect(owner.address());
  std::vector<int64_t> sizes;
  std::vector<Span> spans;
  for (const auto& [name, view] : arena.layout().entries()) {
    EXPECT_THAT(shared_mappings(), ElementsAre("rw-s"));
    sizes.push_back(view.shape[0]);
    spans.push_back({whole.data + view.offset, view.region().size, whole.owner});
    const TensorSet local = scattered(sizes);
    const Grant grant = owner.expose(name, {local.shared_layout(), Memory(spans)});
    peer.read(name, local).wait();
    EXPECT_TRUE(std::ranges::equal(local.bytes(name), arena.bytes(name)));
    EXPECT_EQ(std::ranges::count(shared_mappings(), "r--s"), sizes.size() == 3 ? 1 : 0);
  }
}

TEST(Shm, AFetchThatWasAbandonedBringsNothingThoughTheOwnerHasYetToHear) {
  // The owner's lifeline stays open, as if the owner had checked it just before it froze.
  auto [near, far] = socket_pair(SOCK_SEQPACKET);
  auto guard = std::make_unique<shm::GuardPage>();
  shm::PeerProcess at_target(::getpid(), std::move(near), guard->address());
  if (!at_target.is_readable()) GTEST_SKIP() << "ptrace is denied";
  const TensorSet source = shaped({100'000}, 1);
  const TensorSet destination = shaped({100'000});
  const iovec into{destination.bytes("t0").data(), 100'000};
  const Region from = source.memory().spans()[0].region();
  EXPECT_EQ(at_target.fetch({&into, 1}, {&from, 1}), shm::PeerProcess::Outcome::kCopied);

  shm::PeerProcess(::getpid(), {}, shm::PeerProcess::sample_address(), std::move(guard))
      .abandon_fetches();
  const shm::GuardPage of_a_later_connection;
  fill(source, 2);
  EXPECT_NE(at_target.fetch({&into, 1}, {&from, 1}), shm::PeerProcess::Outcome::kCopied);
  EXPECT_TRUE(holds(destination, 1));
}

TEST(Shm, APoolsVersionsAreMapped) {
  const PoolNode node(options_for("auto"));
  Pool pool(node.address(), Agent(options_for("auto")));
  pool.publish("w", packed({2 * kMiB}, 1));
  EXPECT_TRUE(holds(pool.open("w")->pull(), 1));
  EXPECT_THAT(shared_mappings(), UnorderedElementsAre("rw-s", "r--s"));
}

TEST(Shm, WhereOneSideMayNotPtraceItSaysSoAndStillWorks) {
  const auto denied = [] { return without_ptrace([] { return Agent(options_for("shm")); }); };
  for (const bool owner_denied : {false, true}) {
    const Agent owner = owner_denied ? denied() : Agent(options_for("shm"));
    const Agent initiator = owner_denied ? Agent(options_for("shm")) : denied();
    const TensorSet remote = shaped({5 * kMiB}, 1);
    const TensorSet local = shaped({5 * kMiB});
    const Grant grant = owner.expose("w", remote, true);
    // The initiator's probe runs on this thread and passes, so the refusal first shows in a copy.
    const Peer peer = initiator.connect(owner.address());
    peer.read("w", local).wait();
    EXPECT_TRUE(holds(local, 1));
    fill(local, 2);
    peer.write("w", local).wait();
    EXPECT_TRUE(holds(remote, 2));
    EXPECT_THAT(peer.route(), HasSubstr(owner_denied ? ", writes go through local sockets"
                                                     : "not shared go through local sockets"));
  }
}

TEST(Shm, AnOwnerThatLosesPtraceLaterGetsTheBytesAnotherWay) {
  if (::getuid() != 0) GTEST_SKIP() << "it takes root to change a process's user";
  Child owner(options_for("shm"));
  ASSERT_EQ(owner.ask("expose w 5000000 0"), "ok");
  const Peer peer = Agent(options_for("shm")).connect(owner.address());
  EXPECT_THAT(peer.route(), HasSubstr("direct copies"));
  ASSERT_EQ(owner.ask("become 65534"), "ok");
  peer.write("w", shaped({5'000'000}, 1), {.notice = ""}).wait();
  EXPECT_EQ(owner.ask("holds w 1"), "yes");
  EXPECT_THAT(peer.route(), HasSubstr("writes go through local sockets"));
}

}  // namespace
}  // namespace towline::test
