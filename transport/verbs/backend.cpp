#include <towline/common/log.hpp>
#include <towline/transport/verbs/backend.hpp>
#include <towline/transport/verbs/locked_memory.hpp>
#include <towline/transport/verbs/remote_keys.hpp>
#include <towline/transport/verbs/send_queue.hpp>

namespace towline::verbs {
namespace {

class VerbsLink final : public Link {
 public:
  VerbsLink(std::shared_ptr<Device> device, std::shared_ptr<SendQueue> queue)
      : device_(std::move(device)), queue_(std::move(queue)) {}

  std::string describe() const override { return device_->describe(); }

  std::any import_keys(std::string_view keys, uint64_t size) const override {
    return RemoteKeys(keys, size);
  }

  Cancel submit(Batch batch) override {
    const auto job = std::make_shared<Job>(std::move(batch));
    // On the caller's thread, since the loop's must keep every link's queue fed.
    if (Status status = attempt([&] { job->register_local(*device_); }); status.ok()) {
      queue_->submit(job);
    } else {
      job->end(std::move(status));
    }
    return [queue = queue_, job](Status why) { queue->cancel(job, std::move(why)); };
  }

  void close(Status why) override { queue_->close(std::move(why)); }

 private:
  std::shared_ptr<Device> device_;
  std::shared_ptr<SendQueue> queue_;
};

/// A queue pair that only the peer posts to. The NIC serves it, and no thread here takes part.
class VerbsInlet final : public Inlet {
 public:
  VerbsInlet(std::shared_ptr<Device> device, std::string_view offer, Duration patience)
      : pair_(std::move(device), QueuePair::Role::kTarget) {
    pair_.connect(offer, patience);
  }

  std::string answer() const override { return pair_.endpoint(); }

 private:
  QueuePair pair_;
};

class VerbsBackend final : public Backend {
 public:
  VerbsBackend(std::shared_ptr<Device> device, const AgentOptions& options, Counters& counters)
      : device_(std::move(device)), options_(options), counters_(counters) {}

  std::shared_ptr<Link> connect(const LinkSetup& setup) override {
    auto pair = std::make_unique<QueuePair>(device_, QueuePair::Role::kInitiator);
    pair->connect(setup.exchange(pair->endpoint()), options_.peer_timeout);
    pair->probe(options_.connect_timeout);
    auto queue = std::make_shared<SendQueue>(loop_, std::move(pair), counters_,
                                             options_.peer_timeout, setup.on_failure);
    return std::make_shared<VerbsLink>(device_, std::move(queue));
  }

  std::unique_ptr<Inlet> accept(const InletSetup& setup) override {
    return std::make_unique<VerbsInlet>(device_, setup.offer, options_.peer_timeout);
  }

  Export export_memory(const Memory& memory, bool writable) override {
    RegisteredMemory registered = device_->registrations().acquire(
        memory.spans(), writable ? Access::kRemoteWrite : Access::kRemoteRead);
    std::string keys = RemoteKeys::serialize(memory, registered);
    return {std::move(keys), std::move(registered)};
  }

  void stop() override { loop_.stop(); }

 private:
  std::shared_ptr<Device> device_;
  const AgentOptions& options_;
  Counters& counters_;
  Loop loop_{"towline-verbs"};
};

}  // namespace

std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters) {
  auto device = std::make_shared<Device>(options, counters);
  // Under a small limit a link would connect, and then fail on the first real tensor.
  const auto limit = locked_memory_limit();
  if (options.backend == "auto" && limit && *limit < kGiB) {
    throw ResourceError(describe_locked_memory_limit(*limit));
  }
  const auto fork_status = Library::get().is_fork_initialized;
  if (fork_status != nullptr && fork_status() == IBV_FORK_DISABLED) {
    warn(
        "on this kernel a fork can make RDMA use stale pages (set RDMAV_FORK_SAFE=1, or use Linux "
        "5.12 or later)");
  }
  return std::make_unique<VerbsBackend>(std::move(device), options, counters);
}

}  // namespace towline::verbs
