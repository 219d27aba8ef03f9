#include <towline/common/codec.hpp>
#include <towline/common/log.hpp>
#include <towline/transport/backend/locked_memory.hpp>
#include <towline/transport/backends/verbs/backend.hpp>
#include <towline/transport/backends/verbs/ports.hpp>
#include <towline/transport/backends/verbs/rail_link.hpp>

namespace towline::verbs {
namespace {

// A key covers one range, so each piece of a strided tensor takes a registration, which is charged
// for whole pages. Beyond these numbers, having the owner gather the pieces costs less.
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

class VerbsBackend final : public Backend {
 public:
  VerbsBackend(std::vector<std::shared_ptr<Device>> devices, const AgentOptions& options,
               Counters& counters)
      : fabric_(std::move(devices), options, counters) {}

  std::shared_ptr<Link> connect(const LinkSetup& setup) override {
    auto link = std::make_shared<RailLink>(fabric_, setup);
    link->connect();
    return link;
  }

  std::unique_ptr<TargetEndpoint> accept(const TargetEndpointSetup& setup) override {
    return accept_rail(fabric_.devices, setup, fabric_.rail_patience());
  }

  /// On every port, so that a peer can move to any rail without asking.
  ExportedKeys export_memory(const GrantedMemory& granted) override {
    const Memory& memory = granted.memory;
    std::vector<Span> pieces;
    // Keys that outlive a grant confine nobody to it, so one for all of the memory serves each
    // part.
    const bool avoids_gaps = granted.footprint && granted.lifetime;
    if (avoids_gaps) {
      const uint64_t most = std::max(kFewPieces, memory.size() / kLeastBytesPerKey);
      const auto regions = granted.footprint->pieces(memory.size(), most);
      if (!regions) return {{}, {}, "its strides leave too many gaps for each piece to have a key"};
      pieces = spans_at(memory, *regions);
    }
    Encoder keys;
    std::vector<RegisteredMemory> held;
    for (const auto& device : fabric_.devices) {
      std::string windows;
      const Status status = attempt([&] {
        held.push_back(device->registrations().acquire(
            avoids_gaps ? pieces : memory.spans(),
            granted.writable ? Access::kRemoteWrite : Access::kRemoteRead, granted.lifetime.get()));
        windows = RemoteKeys::serialize(
            memory, held.back(), [](const Registration& part) { return memory_region(part).rkey; });
      });
      // A NIC that has broken down must not keep the grant from the others, or from tcp.
      if (status.code() != Code::kConnection) status.check();
      keys.put_string(windows);
    }
    return {keys.take(), std::move(held)};
  }

  std::string reach(towline::Device& gpu) override {
    std::string means;
    for (const auto& device : fabric_.devices) means = device->reach(gpu);
    return means;
  }

  void stop() override {
    fabric_.mender.stop();
    fabric_.loop.stop();
  }

 private:
  Fabric fabric_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters) {
  auto devices = open_ports(options, counters);
  const auto limit = locked_memory_limit();
  if (options.backend == "auto" && limit && *limit < kLeastLockedForAuto) {
    throw ResourceError(describe_locked_memory_limit(*limit));
  }
  const auto fork_status = Library::get().is_fork_initialized;
  if (fork_status != nullptr && fork_status() == IBV_FORK_DISABLED) {
    warn(
        "on this kernel a fork can make RDMA use stale pages (set RDMAV_FORK_SAFE=1, or use Linux "
        "5.12 or later)");
  }
  return std::make_unique<VerbsBackend>(std::move(devices), options, counters);
}

}  // namespace towline::verbs
