#include <towline/common/debug.hpp>
#include <towline/common/log.hpp>
#include <towline/transport/backend/locked_memory.hpp>
#include <towline/transport/backends/factories.hpp>
#include <towline/transport/backends/verbs/ports.hpp>
#include <towline/transport/backends/verbs/rail_link.hpp>

namespace towline::verbs {
namespace {

// A key covers one range, so each piece of a strided tensor takes a registration, which is charged
// for whole pages. Beyond these numbers, it costs less for the target to gather the pieces.
constexpr uint64_t kFewPieces = 256;
constexpr uint64_t kLeastBytesPerKey = kMiB;

std::vector<Span> spans_at(const Memory& memory, std::span<const Region> regions) {
  std::vector<Span> spans;
  Memory::Locator locator(memory);
  for (const Region& region : regions) {
    locator.each_part(region, [&](std::span<std::byte> part) {
      spans.push_back({part.data(), part.size(), memory.spans()[locator.index()].owner});
    });
  }
  return spans;
}

/// The target's end of one rail: two queue pairs that post nothing, since the NIC serves the peer's
/// requests. Destroying them fences the rail.
class RailTargetEndpoint final : public TargetEndpoint {
 public:
  RailTargetEndpoint(const std::shared_ptr<VerbsDevice>& device, uint32_t index,
                     const RailOffer& offer, Duration ack_timeout)
      : index_(index),
        urgent_(device, QueuePairRole::kTarget),
        bulk_(device, QueuePairRole::kTarget) {
    urgent_.connect(offer.urgent.value, ack_timeout);
    bulk_.connect(offer.bulk.value, ack_timeout);
  }

  std::string answer() const override {
    return encode(RailAnswer{index_, {urgent_.address()}, {bulk_.address()}});
  }

 private:
  uint32_t index_;
  QueuePair urgent_;
  QueuePair bulk_;
};

class VerbsBackend final : public Backend {
 public:
  VerbsBackend(std::vector<std::shared_ptr<VerbsDevice>> devices, const AgentOptions& options,
               Counters& counters)
      : resources_(std::move(devices), options, counters) {}

  std::shared_ptr<Link> connect(const LinkSetup& setup) override {
    auto link = std::make_shared<RailLink>(resources_, setup);
    link->connect();
    return link;
  }

  std::unique_ptr<TargetEndpoint> accept(const TargetEndpointSetup& setup) override {
    const auto& devices = resources_.devices;
    const auto offer = decode<RailOffer>(setup.offer);
    const Gid initiator{.type = offer.gid_type, .address = offer.gid};
    std::vector<Gid> active;
    std::vector<uint32_t> indices;
    for (uint32_t index = 0; index < devices.size(); ++index) {
      if (!devices[index]->is_active()) continue;
      active.push_back(devices[index]->gid());
      indices.push_back(index);
    }
    if (active.empty()) throw ConnectionError("all of the peer's ports are down");
    const uint32_t chosen = indices[choose_target_port(active, initiator, setup.slot)];
    TOWLINE_DEBUG("peer ", setup.peer, ": accepting rail ", setup.slot, " on ",
                  devices[chosen]->describe());
    return std::make_unique<RailTargetEndpoint>(devices[chosen], chosen, offer,
                                                resources_.rail_timeout());
  }

  /// Registers the memory on every port, so that a peer can move to any rail without asking.
  ExportedKeys export_memory(const GrantedMemory& granted) override {
    const Memory& memory = granted.memory;
    std::vector<Span> pieces;
    // Keys that outlive a grant do not confine the peer anyway, so they need not avoid its gaps.
    const bool avoids_gaps = granted.footprint && granted.lifetime;
    if (avoids_gaps) {
      const uint64_t most = std::max(kFewPieces, memory.size() / kLeastBytesPerKey);
      const auto regions = granted.footprint->pieces(memory.size(), most);
      if (!regions) return {{}, {}, "its strides leave too many gaps for each piece to have a key"};
      pieces = spans_at(memory, *regions);
    }
    VerbsKeys keys;
    std::vector<RegisteredMemory> held;
    for (const auto& device : resources_.devices) {
      KeyWindows& windows = keys.emplace_back().value;
      const Status status = attempt([&] {
        held.push_back(device->registrations().acquire(
            avoids_gaps ? pieces : memory.spans(),
            granted.writable ? Access::kRemoteWrite : Access::kRemoteRead, granted.lifetime.get()));
        windows = list_windows(memory, held.back(),
                               [](const Registration& part) { return memory_region(part).rkey; });
      });
      // A NIC that has broken down must not keep the grant from the others, or from tcp.
      if (status.code() != Code::kConnection) status.check();
    }
    return {encode(keys), std::move(held)};
  }

  std::string reach(Device& gpu) override {
    std::string means;
    for (const auto& device : resources_.devices) means = device->probe_gpudirect(gpu);
    return means;
  }

  void stop() override {
    resources_.setup_loop.stop();
    resources_.loop.stop();
  }

 private:
  VerbsResources resources_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters) {
  auto devices = open_ports(options, counters);
  const auto limit = locked_memory_limit();
  if (options.backend == "auto" && limit && *limit < kLeastLockedForAuto) {
    throw ResourceError(describe_locked_memory_limit(*limit));
  }
  const auto fork_status = ibv().is_fork_initialized;
  if (fork_status != nullptr && fork_status() == IBV_FORK_DISABLED) {
    warn(
        "on this kernel a fork can make RDMA use stale pages (set RDMAV_FORK_SAFE=1, or use Linux "
        "5.12 or later)");
  }
  return std::make_unique<VerbsBackend>(std::move(devices), options, counters);
}

}  // namespace towline::verbs
