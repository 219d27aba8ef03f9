#include <towline/common/debug.hpp>
#include <towline/common/log.hpp>
#include <towline/transport/backend/dma_buf_scope.hpp>
#include <towline/transport/backend/keyed_regions.hpp>
#include <towline/transport/backend/locked_memory.hpp>
#include <towline/transport/backends/factories.hpp>
#include <towline/transport/backends/verbs/ports.hpp>
#include <towline/transport/backends/verbs/rail_link.hpp>

namespace towline::verbs {
namespace {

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

/// The target's end of one rail: queue pairs that post nothing, since the NIC serves the peer's
/// requests. Destroying them fences the rail. The end for `kPortTableSlot` is only an answer.
class RailTargetEndpoint final : public TargetEndpoint {
 public:
  explicit RailTargetEndpoint(std::string answer, QueuePairs pairs = {})
      : answer_(std::move(answer)), pairs_(std::move(pairs)) {}

  std::string answer() const override { return answer_; }

 private:
  std::string answer_;
  QueuePairs pairs_;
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
    if (setup.slot == kPortTableSlot) {
      return std::make_unique<RailTargetEndpoint>(encode(resources_.port_table()));
    }
    const auto offer = decode<RailOffer>(setup.offer);
    if (offer.target_port >= resources_.devices.size() ||
        offer.end.pairs.size() > 1 + kMaxBulkPairs) {
      throw FormatError("the offer names no port of this side, or has too many queue pairs");
    }
    const std::shared_ptr<VerbsDevice>& device = resources_.devices[offer.target_port];
    const auto port = device->state();
    if (!port->works()) throw ConnectionError("the peer's ", port->describe(), ": ", port->problem);
    TOWLINE_DEBUG("peer ", setup.peer, ": accepting rail ", setup.slot, " on ", port->describe());
    QueuePairs pairs;
    while (pairs.size() < offer.end.pairs.size()) {
      pairs.push_back(std::make_unique<QueuePair>(
          device, *port, offer.partition, QueuePairRole::kTarget, device->idle_completions()));
    }
    connect_pairs(pairs, *port, offer.end, resources_.options.rail_timeout);
    std::string answer = encode(describe_end(*port, pairs));
    return std::make_unique<RailTargetEndpoint>(std::move(answer), std::move(pairs));
  }

  /// Registers the memory on every port that reaches it, so that a peer can move to any rail
  /// without asking.
  ExportedKeys export_memory(const GrantedMemory& granted) override {
    const Memory& memory = granted.memory;
    const std::optional<std::vector<Region>> regions = keyed_regions(granted);
    if (!regions) return {{}, {}, std::string(kTooManyGaps)};
    auto held = resources_.register_on(
        ports_for_grant(memory), spans_at(memory, *regions),
        granted.writable ? Access::kRemoteWrite : Access::kRemoteRead, granted.lifetime.get());
    // Pages that were never touched lie on a node only now that they are registered.
    VerbsKeys keys{resources_.zones(memory), {}};
    for (const std::optional<RegisteredMemory>& registered : held) {
      KeyWindows& windows = keys.ports.emplace_back().value;
      if (!registered) continue;
      windows = list_windows(memory, *registered,
                             [](const Registration& part) { return memory_region(part).rkey; });
    }
    return {encode(keys), std::move(held)};
  }

  /// Storage and management ports often cannot reach a GPU, so one port that can is enough.
  std::string reach(Device& gpu) override {
    const DmaBufScope one_export;
    std::string means;
    Status refusal;
    for (const auto& device : resources_.devices) {
      std::string of_port;
      const Status probed = attempt([&] { of_port = device->probe_gpudirect(gpu); });
      if (!device->has_worked()) continue;
      if (probed.ok()) means = of_port;
      if (refusal.ok()) refusal = probed;
    }
    if (means.empty()) refusal.check();
    return means;
  }

  std::vector<std::string> ports_near(Device& gpu) override {
    const PortCosts costs = resources_.locality.costs(gpu);
    std::map<uint8_t, std::vector<std::string>> by_cost;
    for (size_t index = 0; index < costs.size(); ++index) {
      const VerbsDevice& device = *resources_.devices[index];
      const auto port = device.state();
      if (port->works() && !device.refuses(gpu)) by_cost[costs[index]].push_back(port->name());
    }
    return by_cost.empty() ? std::vector<std::string>() : by_cost.begin()->second;
  }

  void stop() override { resources_.stop(); }

 private:
  /// A port that has never worked may yet come up, so it gets keys too. But it must not use up a
  /// limit on locked memory.
  std::vector<size_t> ports_for_grant(const Memory& memory) const {
    std::vector<size_t> ports;
    for (size_t index = 0; index < resources_.devices.size(); ++index) {
      const VerbsDevice& device = *resources_.devices[index];
      const auto refuses = [&](const Device* gpu) { return device.refuses(*gpu); };
      if (std::ranges::any_of(memory.devices(), refuses)) continue;
      if (device.has_worked() || !locked_memory_limit()) ports.push_back(index);
    }
    if (ports.empty()) throw ResourceError("no one port reaches all of the grant's GPUs");
    return ports;
  }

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
