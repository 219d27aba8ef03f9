#include <towline/common/debug.hpp>
#include <towline/transport/backend/keyed_regions.hpp>
#include <towline/transport/backends/factories.hpp>
#include <towline/transport/backends/libfabric/link.hpp>
#include <towline/transport/backends/libfabric/responder.hpp>

namespace towline::libfabric {
namespace {

/// Lets the control thread own a `FabricResponder`, which belongs to the backend's loop.
class FabricTargetEndpoint final : public TargetEndpoint {
 public:
  FabricTargetEndpoint(FabricResources& resources, const TargetEndpointSetup& setup)
      : loop_(resources.loop),
        responder_(std::make_shared<FabricResponder>(resources, setup)),
        leases_(setup.leases),
        answer_(encode(responder_->answer())),
        wants_doorbell_(resources.target_polls()) {}
  FabricTargetEndpoint(const FabricTargetEndpoint&) = delete;
  FabricTargetEndpoint& operator=(const FabricTargetEndpoint&) = delete;

  /// A provider knows nothing of leases, so they are all held until its endpoints are closed.
  ~FabricTargetEndpoint() override {
    loop_.post([responder = std::move(responder_), held = leases_->all()] { responder->close(); });
  }

  std::string answer() const override { return answer_; }

  void adopt(Descriptor& stream) override {
    if (!std::exchange(wants_doorbell_, false)) return;
    loop_.post([responder = responder_, doorbell = std::move(stream)]() mutable {
      responder->listen(std::move(doorbell));
    });
  }

 private:
  Loop& loop_;
  std::shared_ptr<FabricResponder> responder_;
  std::shared_ptr<TargetLeases> leases_;
  std::string answer_;
  bool wants_doorbell_;
};

class FabricBackend final : public Backend {
 public:
  FabricBackend(const AgentOptions& options, Counters& counters) : resources_(options, counters) {}

  std::shared_ptr<Link> connect(const LinkSetup& setup) override {
    auto link = std::make_shared<FabricLink>(resources_, setup);
    link->connect();
    return link;
  }

  std::unique_ptr<TargetEndpoint> accept(const TargetEndpointSetup& setup) override {
    TOWLINE_DEBUG("peer ", setup.peer, ": making endpoints on ", resources_.choice.describe());
    return std::make_unique<FabricTargetEndpoint>(resources_, setup);
  }

  ExportedKeys export_memory(const GrantedMemory& granted) override {
    const Memory& memory = granted.memory;
    const std::optional<std::vector<Region>> regions = keyed_regions(granted);
    if (!regions) return {{}, {}, std::string(kTooManyGaps)};
    const auto acquire = [&](RegistrationCache& cache, const std::vector<Span>& near) {
      return cache.acquire(near, granted.writable ? Access::kRemoteWrite : Access::kRemoteRead,
                           granted.lifetime.get());
    };
    auto [zones, held] = resources_.register_near(memory, *regions, acquire);
    FabricKeys keys{std::move(zones), {}};
    keys.windows.resize(held.size());
    for (const Zone& zone : keys.zones) {
      for (const size_t device : nearest_devices(zone.costs)) {
        KeyWindows& windows = keys.windows[device].value;
        if (windows.empty()) windows = FabricDomain::windows_of(memory, held[device]);
      }
    }
    return {encode(keys), std::move(held)};
  }

  std::string reach(Device& gpu) override {
    if (!resources_.choice.is_efa()) throw NotFoundError("it has no EFA device");
    std::string means;
    for (const size_t index : nearest_devices(resources_.locality.costs(gpu))) {
      FabricDomain& domain = resources_.domains[index];
      if ((domain.info().caps & FI_HMEM) == 0) {
        throw ResourceError("this libfabric offers no GPU memory on ", domain.name(),
                            " (it may be built without CUDA)");
      }
      FabricEndpoint::check_gpudirect(domain);
      means = domain.probe_gpudirect(gpu);
    }
    return means;
  }

  std::vector<std::string> ports_near(Device& gpu) override {
    std::vector<std::string> names;
    for (const size_t index : nearest_devices(resources_.locality.costs(gpu))) {
      names.push_back(resources_.domains[index].name());
    }
    return names;
  }

  void stop() override { resources_.loop.stop(); }

 private:
  FabricResources resources_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters) {
  return std::make_unique<FabricBackend>(options, counters);
}

}  // namespace towline::libfabric
