#include <towline/transport/backends/ucx/backend.hpp>
#include <towline/transport/backends/ucx/link.hpp>

namespace towline::ucx {
namespace {

/// A worker that only the peer makes endpoints to. It has to make progress even where a NIC serves
/// the requests, to set those up.
class UcxTargetEndpoint final : public TargetEndpoint {
 public:
  UcxTargetEndpoint(Loop& loop, const Context& context, const ExportedKeys& sample,
                    std::shared_ptr<TargetLeases> loans)
      : loop_(loop), worker_(std::make_shared<Worker>(loop, context)), loans_(std::move(loans)) {
    answer_ = Encoder().put_string(worker_->address()).put_string(sample.keys).take();
    loop.post([worker = worker_] { worker->run([] { return false; }); });
  }
  UcxTargetEndpoint(const UcxTargetEndpoint&) = delete;
  UcxTargetEndpoint& operator=(const UcxTargetEndpoint&) = delete;

  /// UCX knows nothing of loans, so they are all held until it has stopped.
  ~UcxTargetEndpoint() override {
    loop_.post([worker = std::move(worker_), held = loans_->all()] { worker->destroy(); });
  }

  std::string answer() const override { return answer_; }

 private:
  Loop& loop_;
  std::shared_ptr<Worker> worker_;
  std::shared_ptr<TargetLeases> loans_;
  std::string answer_;
};

class UcxBackend final : public Backend {
 public:
  UcxBackend(const AgentOptions& options, Counters& counters)
      : options_(options), counters_(counters), context_(options, counters) {}

  std::shared_ptr<Link> connect(const LinkSetup& setup) override {
    auto link = std::make_shared<UcxLink>(loop_, context_, options_, counters_, setup);
    link->connect();
    return link;
  }

  std::unique_ptr<TargetEndpoint> accept(const TargetEndpointSetup& setup) override {
    return std::make_unique<UcxTargetEndpoint>(loop_, context_, export_memory({sample_}),
                                               setup.loans);
  }

  ExportedKeys export_memory(const GrantedMemory& granted) override {
    return GrantKeys::export_memory(context_, granted.memory, granted.writable);
  }

  std::string reach(Device& gpu) override {
    std::string means = context_.reach(gpu);
    // With a GPU's copies pending, arming a worker crashes a thread that has no CUDA context.
    loop_.post([this, &gpu] {
      if (!entered_) entered_ = gpu.enter();
    });
    return means;
  }

  void stop() override {
    loop_.post([this] { entered_ = nullptr; });
    loop_.stop();
  }

 private:
  const AgentOptions& options_;
  Counters& counters_;
  Context context_;
  /// For peers to probe.
  const Memory sample_{Allocation::create(1)};
  /// Belongs to the loop's thread.
  std::shared_ptr<void> entered_;
  Loop loop_{"towline-ucx"};
};

}  // namespace

std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters) {
  return std::make_unique<UcxBackend>(options, counters);
}

Findings examine(const AgentOptions& options) {
  std::string what;
  const Status loaded = attempt([&] { what = Library::get().get_version_string(); });
  if (loaded.ok()) return {{Finding::Verdict::kFine, "UCX", what}};
  if (options.backend != "ucx") {
    return {{Finding::Verdict::kFine, "UCX",
             text(loaded.message(), "; only the backend ucx needs it")}};
  }
  return {{Finding::Verdict::kProblem, "UCX", loaded.message(),
           "install UCX 1.13 or later (on Debian or Ubuntu, libucx0)"}};
}

}  // namespace towline::ucx
