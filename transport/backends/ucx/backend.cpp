#include <towline/common/debug.hpp>
#include <towline/transport/backends/factories.hpp>
#include <towline/transport/backends/ucx/link.hpp>

namespace towline::ucx {
namespace {

/// The target's end of a link is a worker that only the peer makes endpoints to. The worker must
/// make progress even where a NIC serves the requests, in order to set those endpoints up.
class UcxTargetEndpoint final : public TargetEndpoint {
 public:
  UcxTargetEndpoint(Loop& loop, const UcxContext& context, const ExportedKeys& sample,
                    std::shared_ptr<TargetLeases> leases)
      : loop_(loop),
        worker_(std::make_shared<UcxWorker>(loop, context)),
        leases_(std::move(leases)) {
    answer_ = encode(UcxAnswer{worker_->address(), sample.keys});
    loop.post([worker = worker_] { worker->run([] { return false; }); });
  }
  UcxTargetEndpoint(const UcxTargetEndpoint&) = delete;
  UcxTargetEndpoint& operator=(const UcxTargetEndpoint&) = delete;

  /// UCX knows nothing of leases, so they are all held until the worker has been destroyed.
  ~UcxTargetEndpoint() override {
    loop_.post([worker = std::move(worker_), held = leases_->all()] { worker->destroy(); });
  }

  std::string answer() const override { return answer_; }

 private:
  Loop& loop_;
  std::shared_ptr<UcxWorker> worker_;
  std::shared_ptr<TargetLeases> leases_;
  std::string answer_;
};

class UcxBackend final : public Backend {
 public:
  UcxBackend(const AgentOptions& options, Counters& counters) : context_(options, counters) {}

  std::shared_ptr<Link> connect(const LinkSetup& setup) override {
    auto link = std::make_shared<UcxLink>(loop_, context_, setup);
    link->connect();
    return link;
  }

  std::unique_ptr<TargetEndpoint> accept(const TargetEndpointSetup& setup) override {
    TOWLINE_DEBUG("peer ", setup.peer, ": making a worker on ", context_.describe());
    return std::make_unique<UcxTargetEndpoint>(loop_, context_, export_memory({sample_}),
                                               setup.leases);
  }

  ExportedKeys export_memory(const GrantedMemory& granted) override {
    RegisteredMemory registered = context_.registrations().acquire(
        granted.memory.spans(), granted.writable ? Access::kRemoteWrite : Access::kRemoteRead);
    const std::span parts = registered.parts();
    const auto index_of = [&](const Registration& part) { return &part - parts.data(); };
    UcxKeys keys{{list_windows(granted.memory, registered, index_of)}, {}};
    for (const Registration& part : parts) keys.packed.push_back(mapping_of(part).packed_key);
    return {encode(keys), std::move(registered)};
  }

  std::string reach(Device& gpu) override {
    std::string means = context_.probe_gpudirect(gpu);
    // With a GPU's copies pending, arming a worker crashes a thread that has no CUDA context.
    loop_.post([this, &gpu] {
      if (!cuda_context_) cuda_context_ = gpu.enter();
    });
    return means;
  }

  void stop() override {
    loop_.post([this] { cuda_context_ = nullptr; });
    loop_.stop();
  }

 private:
  UcxContext context_;
  /// The byte that peers read to probe the path.
  const Memory sample_{Allocation::create(1)};
  /// This keeps a CUDA context current on the loop's thread, to which it belongs.
  std::shared_ptr<void> cuda_context_;
  Loop loop_{"towline-ucx"};
};

}  // namespace

std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters) {
  return std::make_unique<UcxBackend>(options, counters);
}

Findings check_host(const AgentOptions& options) {
  std::string what;
  const Status loaded = attempt([&] { what = ucp().get_version_string(); });
  if (loaded.ok()) return {{Finding::Verdict::kFine, "UCX", what}};
  if (options.backend != "ucx") {
    return {{Finding::Verdict::kFine, "UCX",
             text(loaded.message(), "; only the backend ucx needs it")}};
  }
  return {{Finding::Verdict::kProblem, "UCX", loaded.message(),
           "install UCX 1.13 or later (on Debian or Ubuntu, libucx0)"}};
}

}  // namespace towline::ucx
