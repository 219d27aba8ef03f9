// These tests run the backend libfabric on a stand-in for EFA, which records any call that EFA's
// manual does not allow.

#include "simulated/efa.hpp"

#include <towline/transport/diagnosis.hpp>

#include "simulated/host_device.hpp"
#include "support/backend_test.hpp"
#include "support/scratch_folder.hpp"

namespace towline::test {
namespace {

using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Pair;

constexpr int kGpus = 8;
constexpr int kDevicesByGpu = 4;

std::string efa_name(int number) { return text("efa", number); }
std::string gpu_bus(int gpu) { return text("0000:", gpu + 1, "2:00.0"); }

/// Describes a host with four EFA devices under each GPU's PCIe switch, as hwloc would.
std::string eight_gpu_host() {
  const std::string sets =
      R"(cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1")";
  std::string xml = text(R"(<?xml version="1.0"?>)", '\n', R"(<topology version="2.0">)",
                         R"(<object type="Machine" os_index="0" )", sets, ">",
                         R"(<object type="NUMANode" os_index="0" )", sets, "/>",
                         R"(<object type="PU" os_index="0" )", sets, "/>");
  const std::string ids = R"( [0000:0000] [0000:0000] 00")";
  for (int gpu = 0; gpu < kGpus; ++gpu) {
    const int bus = gpu + 1;
    xml += text(R"(<object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[)", bus,
                "0-", bus, R"(2]">)", R"(<object type="Bridge" bridge_type="1-1" depth="1" )",
                R"(bridge_pci="0000:[)", bus, "2-", bus, R"(2]" pci_busid="0000:)", bus,
                R"(0:00.0" pci_type="0604)", ids, ">", R"(<object type="PCIDev" pci_busid=")",
                gpu_bus(gpu), R"(" pci_type="0302)", ids, "/>");
    for (int slot = 0; slot < kDevicesByGpu; ++slot) {
      xml += text(R"(<object type="PCIDev" pci_busid="0000:)", bus, "2:0", slot + 1,
                  R"(.0" pci_type="0200)", ids, R"(><object type="OSDev" osdev_type="3" name=")",
                  efa_name(gpu * kDevicesByGpu + slot), R"("/></object>)");
    }
    xml += "</object></object>";
  }
  return xml + "</object></topology>";
}

class ModelledEfa : public ::testing::Test {
 protected:
  void SetUp() override {
    change([](EfaModel& model) { model = {}; });
  }

  void TearDown() override {
    ::unsetenv("HWLOC_XMLFILE");
    EXPECT_THAT(seen().faults, IsEmpty());
    EXPECT_TRUE(eventually([] { return seen().open_objects == 0; }));
  }

  template <class Change>
  static void change(const Change& apply) {
    const std::scoped_lock lock(towline_efa_controls()->mutex);
    apply(towline_efa_controls()->model);
  }

  static EfaModel seen() {
    const std::scoped_lock lock(towline_efa_controls()->mutex);
    return towline_efa_controls()->model;
  }

  static AgentOptions options(std::string nic = "") {
    AgentOptions made = options_for("libfabric");
    made.nic = std::move(nic);
    return made;
  }

  void use_eight_gpu_host() {
    folder_.put("host.xml", eight_gpu_host());
    ::setenv("HWLOC_XMLFILE", (folder_.path() / "host.xml").c_str(), 1);
    change([](EfaModel& model) {
      model.devices.clear();
      for (int at = 0; at < kGpus * kDevicesByGpu; ++at) model.devices.push_back(efa_name(at));
    });
  }

  /// Returns one tensor with `size` bytes on each of these GPUs.
  static TensorSet on_gpus(const std::vector<int>& gpus, int64_t size, uint64_t seed = 0) {
    std::vector<Span> spans;
    spans.reserve(gpus.size());
    for (const int gpu : gpus) {
      spans.push_back(Memory(HostDevice::at(0, gpu_bus(gpu)).allocate(size)).spans()[0]);
    }
    const View whole = View::contiguous({}, {size * std::ssize(gpus)});
    TensorSet made(std::make_shared<Layout>(std::vector<Layout::Entry>{{"t0", whole}}),
                   Memory(std::move(spans)));
    fill(made, seed);
    return made;
  }

  /// Reads and then writes all of `remote`, which holds the pattern 1.
  static void read_and_write(const Peer& peer, const TensorSet& remote, const TensorSet& local) {
    peer.read("w", local).wait();
    EXPECT_TRUE(holds(local, 1));
    fill(local, 2);
    peer.write("w", local).wait();
    EXPECT_TRUE(holds(remote, 2));
  }

  /// Lists the pairs of devices that have carried more than a probe, as "FROM>TO".
  static std::vector<std::string> pairs_used() {
    std::vector<std::string> used;
    for (const auto& [ends, bytes] : seen().bytes) {
      if (bytes > 1) used.push_back(text(ends.first, '>', ends.second));
    }
    return used;
  }

  ScratchFolder folder_;
};

TEST_F(ModelledEfa, BothFabricsMoveLargeAndSmallTensorsWithinTheManual) {
  std::vector<int64_t> sizes(600, 100);
  sizes.insert(sizes.end(), {64 * kKiB, 64 * kKiB + 1, 9 * kMiB + 1});
  for (const bool direct : {true, false}) {
    change([&](EfaModel& model) { model.direct = direct; });
    const Agent owner(options());
    const TensorSet remote = scattered(sizes, 1);
    const Grant grant = owner.expose("w", remote, true);
    const Peer peer = Agent(options()).connect(owner.address());
    read_and_write(peer, remote, scattered(sizes));
    EXPECT_THAT(peer.route(),
                EndsWith(direct ? ", efa-direct on efa0, efa1" : ", efa on efa0, efa1"));
    // Once the transfers have ended, neither side goes on polling.
    EXPECT_TRUE(eventually([] {
      const uint64_t polls = seen().polls;
      std::this_thread::sleep_for(50ms);
      return seen().polls == polls;
    }));
  }
}

TEST_F(ModelledEfa, HostMemorySpreadsOverAll32Devices) {
  use_eight_gpu_host();
  const Agent owner(options());
  const TensorSet remote = shaped({32 * kMiB}, 1);
  const Grant grant = owner.expose("w", remote, true);
  const Peer peer = Agent(options()).connect(owner.address());
  read_and_write(peer, remote, shaped({32 * kMiB}));
  EXPECT_THAT(peer.route(), EndsWith("efa-direct on 32 devices"));
  const std::vector<RailStatus> rails = peer.rails();
  ASSERT_EQ(rails.size(), 32);
  for (const RailStatus& rail : rails) {
    EXPECT_EQ(rail.local_port, rail.remote_port);
    EXPECT_EQ(rail.local_rate, 12'500'000'000);
    EXPECT_EQ(rail.bytes, 2 * kMiB);
    EXPECT_EQ(seen().bytes.at({rail.local_port, rail.remote_port}), rail.bytes + 1);
  }
}

TEST_F(ModelledEfa, EachGpuUsesItsOwnDevicesOnBothSides) {
  use_eight_gpu_host();
  const Agent owner(options());
  const Agent initiator(options());
  const TensorSet remote = on_gpus({2, 0}, 4 * kMiB, 1);
  const Grant grant = owner.expose("w", remote, true);
  const Peer peer = initiator.connect(owner.address());
  read_and_write(peer, remote, on_gpus({1, 7}, 4 * kMiB));
  const auto has_carried = [](const RailStatus& rail) { return rail.bytes == 2 * kMiB; };
  EXPECT_EQ(std::ranges::count_if(peer.rails(), has_carried), 2 * kDevicesByGpu);
  EXPECT_THAT(pairs_used(), ElementsAre("efa28>efa0", "efa29>efa1", "efa30>efa2", "efa31>efa3",
                                        "efa4>efa8", "efa5>efa9", "efa6>efa10", "efa7>efa11"));
  EXPECT_EQ(initiator.stats().bytes_gpudirect, 16 * kMiB);
  EXPECT_EQ(seen().gpu_registrations.size(), 4 * kDevicesByGpu);
  EXPECT_THAT(seen().gpu_registrations, ::testing::Each(Pair(::testing::_, true)));
}

TEST_F(ModelledEfa, OneDeviceTalksToAllOfALargerHosts) {
  const Agent owner(options());
  const TensorSet remote = shaped({4 * kMiB}, 1);
  const Grant grant = owner.expose("w", remote, true);
  read_and_write(Agent(options("efa1")).connect(owner.address()), remote, shaped({4 * kMiB}));
  EXPECT_THAT(pairs_used(), ElementsAre("efa1>efa0", "efa1>efa1"));
}

TEST_F(ModelledEfa, AnOldReleaseRegistersAGpuWithoutDmaBuf) {
  change([](EfaModel& model) { model = {.release = 1U << 16U | 19U, .direct = false}; });
  REQUIRE_MEMORY("gpudirect");
  const Agent owner(options());
  const TensorSet remote = shaped({3 * kMiB}, 1);
  const Grant grant = owner.expose("w", remote, true);
  read_and_write(Agent(options()).connect(owner.address()), remote, shaped({3 * kMiB}));
  EXPECT_THAT(seen().gpu_registrations, ElementsAre(Pair("efa0", false), Pair("efa1", false)));
  use_memory("").check();
}

TEST_F(ModelledEfa, AGpuThatCannotBeReachedIsStagedAndTheRouteSaysWhy) {
  for (const bool with_cuda : {false, true}) {
    change([&](EfaModel& model) {
      model.built_with_cuda = with_cuda;
      model.reaches_gpus = false;
    });
    const Agent owner(options());
    const TensorSet remote = on_gpus({0}, 3 * kMiB, 1);
    const Grant grant = owner.expose("w", remote, true);
    const Peer peer = Agent(options()).connect(owner.address());
    read_and_write(peer, remote, on_gpus({1}, 3 * kMiB));
    EXPECT_THAT(peer.route(),
                HasSubstr(with_cuda ? "cannot use GPUDirect on efa0" : "built without CUDA"));
    EXPECT_THAT(seen().gpu_registrations, IsEmpty());
  }
}

TEST_F(ModelledEfa, AFailedDeviceEndsTheConnectionAndIsNamed) {
  const Agent owner(options());
  const Grant grant = owner.expose("w", shaped({8 * kMiB}, 1));
  const Agent initiator(options());
  const Peer peer = initiator.connect(owner.address());
  change([](EfaModel& model) { model.broken_device = "efa1"; });
  EXPECT_ERROR(peer.read("w", shaped({8 * kMiB})).wait(), ConnectionError,
               "a request failed on efa1: Input/output error (unresponsive receiver)");
  EXPECT_FALSE(peer.connected());
  EXPECT_ERROR(initiator.connect(owner.address()), ConnectionError, "security group");
}

TEST_F(ModelledEfa, AnErrorThatBelongsToNoRequestEndsTheConnection) {
  const Agent owner(options());
  change([](EfaModel& model) { model.own_packets_fail = true; });
  change([](EfaModel& model) { model.silent_device = "efa1"; });
  EXPECT_ERROR(Agent(options()).connect(owner.address()), ConnectionError, "own traffic failed");
}

TEST_F(ModelledEfa, ASilentDeviceIsFoundWhileAnotherGoesOnWorking) {
  const Agent owner(options());
  const Grant large = owner.expose("large", shaped({32 * kMiB}, 1));
  const Grant small = owner.expose("small", shaped({8}, 1));
  AgentOptions impatient = options();
  impatient.peer_timeout = 2s;
  const Peer peer = Agent(impatient).connect(owner.address());
  change([](EfaModel& model) { model.silent_device = "efa1"; });
  const Transfer stuck = peer.read("large", shaped({32 * kMiB}));
  std::vector<Transfer> others;
  EXPECT_TRUE(eventually([&] {
    return !attempt([&] { others.push_back(peer.read("small", shaped({8}))); }).ok() ||
           stuck.done();
  }));
  EXPECT_ERROR(stuck.wait(), ConnectionError, "was silent");
}

TEST_F(ModelledEfa, MemoryStaysRegisteredThroughACancelARevokeOrAClose) {
  const Agent owner(options());
  const Agent initiator(options());
  for (int round = 0; round < 12; ++round) {
    const Grant grant = owner.expose("w", shaped({32 * kMiB}, 1), true);
    const Peer peer = initiator.connect(owner.address());
    const auto before = seen().bytes;
    const Transfer transfer =
        round % 2 == 0 ? peer.read("w", shaped({32 * kMiB})) : peer.write("w", shaped({32 * kMiB}));
    while (seen().bytes == before && !transfer.done()) std::this_thread::yield();
    if (round % 3 == 0) transfer.cancel();
    if (round % 3 == 1) grant.revoke();
    if (round % 3 == 2) peer.close();
    // However it ends, the stand-in's rules are what is checked.
    static_cast<void>(attempt([&] { transfer.wait(); }));
  }
}

TEST_F(ModelledEfa, APeerThatThereIsNoEndpointForIsToldTheLimit) {
  change([](EfaModel& model) { model.most_endpoints = 3; });
  const Agent owner(options());
  const Agent initiator(options());
  const Peer first = initiator.connect(owner.address());
  EXPECT_ERROR(initiator.connect(owner.address()), ResourceError,
               "cannot start one of at most 3 endpoints on efa0");
  first.close();
  EXPECT_TRUE(
      eventually([&] { return attempt([&] { initiator.connect(owner.address()); }).ok(); }));
}

TEST_F(ModelledEfa, PeersOnDifferentFabricsAreToldHowToAgree) {
  const Agent owner(options("efa"));
  EXPECT_ERROR(Agent(options()).connect(owner.address()), MismatchError,
               "runs on efa, not efa-direct (set `nic` to efa on both sides)");
  EXPECT_THAT(Agent(options("efa")).connect(owner.address()).route(), HasSubstr(", efa on "));
}

TEST_F(ModelledEfa, AReleaseThatIsTooOldIsRefused) {
  change([](EfaModel& model) { model.release = 1U << 16U | 11U; });
  EXPECT_ERROR(Agent{options()}, ResourceError, "libfabric 1.11 is too old");
}

TEST_F(ModelledEfa, TheDoctorSaysHowToAskForIt) {
  const auto device = folder_.path() / "class/infiniband/efa0/device";
  std::filesystem::create_directories(device);
  std::filesystem::create_symlink("../../../bus/pci/drivers/efa", device / "driver");
  const auto advice = [] {
    std::string said;
    for (const Finding& finding : diagnose_host({.token = "test"})) {
      if (finding.topic != "EFA" && finding.topic != "libfabric") continue;
      said += text(finding.what, ": ", finding.mend, '\n');
    }
    return said;
  };
  ::setenv("SYSFS_PATH", folder_.path().c_str(), 1);
  EXPECT_THAT(advice(), HasSubstr("TOWLINE_BACKEND=libfabric"));
  EXPECT_THAT(advice(), HasSubstr("efa-direct on efa0, efa1"));
  change([](EfaModel& model) { model.devices.clear(); });
  EXPECT_THAT(advice(), HasSubstr("install AWS's EFA software"));
  std::filesystem::remove(device / "driver");
  EXPECT_EQ(advice(), "");
  ::unsetenv("SYSFS_PATH");
}

}  // namespace
}  // namespace towline::test
