#include <sched.h>

#include <algorithm>
#include <atomic>
#include <deque>

#include <towline/transport/tcp/backend.hpp>
#include <towline/transport/tcp/requester.hpp>
#include <towline/transport/tcp/responder.hpp>

namespace towline::tcp {
namespace {

/// One stream is bound by the one core that copies for it; past four, memory is the bound.
size_t default_streams() {
  cpu_set_t usable;
  if (::sched_getaffinity(0, sizeof usable, &usable) != 0) return 2;
  return std::clamp(CPU_COUNT(&usable), 1, 4);
}

/// The threads that all of an agent's streams share. A stream stays on one.
class Lanes {
 public:
  explicit Lanes(size_t count) {
    for (size_t i = 0; i < count; ++i) loops_.emplace_back("towline-tcp");
  }

  size_t size() const { return loops_.size(); }
  /// Where a peer's first stream goes. Its others follow on, so that no two share a lane.
  size_t take_turn() { return turn_++; }
  Loop& at(size_t turn) { return loops_[turn % loops_.size()]; }

  void stop() {
    for (Loop& loop : loops_) loop.stop();
  }

 private:
  std::deque<Loop> loops_;
  std::atomic<size_t> turn_ = 0;
};

class TcpLink final : public Link {
 public:
  TcpLink(Lanes& lanes, const LinkSetup& setup, Duration patience) {
    const size_t first = lanes.take_turn();
    for (size_t i = 0; i < lanes.size(); ++i) {
      streams_.push_back(std::make_shared<Requester>(lanes.at(first + i), setup.open_stream(),
                                                     backlog_, patience, setup.on_failure));
    }
  }

  std::string describe() const override {
    return text(streams_.size(), streams_.size() == 1 ? " stream" : " streams");
  }

  std::any import_keys(std::string_view /*keys*/, uint64_t /*size*/) const override { return {}; }

  Cancel submit(Batch batch) override {
    const bool one_slice = batch.plan.nbytes() <= Backlog::kSliceBytes;
    const auto job = std::make_shared<Job>(std::move(batch));
    const bool alone = backlog_->add(job);
    for (const auto& stream : streams_) {
      stream->wake();
      if (alone && one_slice) break;
    }
    return [backlog = backlog_, streams = streams_, job](Status why) {
      backlog->fail(job, std::move(why));
      for (const auto& stream : streams) stream->abandon(job);
    };
  }

  void close(Status why) override {
    backlog_->close(why);
    for (const auto& stream : streams_) stream->close();
  }

 private:
  std::shared_ptr<Backlog> backlog_ = std::make_shared<Backlog>();
  std::vector<std::shared_ptr<Requester>> streams_;
};

class TcpInlet final : public Inlet {
 public:
  TcpInlet(Lanes& lanes, InletSetup setup)
      : lanes_(lanes), first_(lanes.take_turn()), setup_(std::move(setup)) {}
  TcpInlet(const TcpInlet&) = delete;
  TcpInlet& operator=(const TcpInlet&) = delete;
  ~TcpInlet() override {
    for (const auto& stream : streams_) stream->close();
  }

  std::string answer() const override { return {}; }

  void adopt(Descriptor socket) override {
    Loop& lane = lanes_.at(first_ + streams_.size());
    streams_.push_back(std::make_shared<Responder>(lane, std::move(socket), setup_));
    streams_.back()->start();
  }

 private:
  Lanes& lanes_;
  size_t first_;
  InletSetup setup_;
  std::vector<std::shared_ptr<Responder>> streams_;
};

class TcpBackend final : public Backend {
 public:
  explicit TcpBackend(const AgentOptions& options)
      : patience_(options.peer_timeout),
        lanes_(options.streams > 0 ? options.streams : default_streams()) {}

  std::shared_ptr<Link> connect(const LinkSetup& setup) override {
    setup.exchange({});
    return std::make_shared<TcpLink>(lanes_, setup, patience_);
  }

  std::unique_ptr<Inlet> accept(const InletSetup& setup) override {
    return std::make_unique<TcpInlet>(lanes_, setup);
  }

  /// No keys: the owner checks each slice against the peer's loans.
  Export export_memory(const Memory& /*memory*/, bool /*writable*/) override { return {}; }

  void stop() override { lanes_.stop(); }

 private:
  Duration patience_;
  Lanes lanes_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& /*counters*/) {
  return std::make_unique<TcpBackend>(options);
}

}  // namespace towline::tcp
