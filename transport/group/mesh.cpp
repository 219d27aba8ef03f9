#include <algorithm>

#include <towline/storage/memory/checksum.hpp>
#include <towline/transport/group/mesh.hpp>
#include <towline/transport/rpc/typed_service.hpp>

namespace towline {
namespace {

/// Queues one rank's messages. It is destroyed after the last, when that rank's connection ends.
class RankMessageService final : public rpc::TypedService<RankMessageService, RankApi> {
 public:
  explicit RankMessageService(std::shared_ptr<RankMessageQueue> queue) : queue_(std::move(queue)) {}
  RankMessageService(const RankMessageService&) = delete;
  RankMessageService& operator=(const RankMessageService&) = delete;
  ~RankMessageService() override {
    if (sender_) queue_->leave(*sender_);
  }

  void handle(RankMessage message) {
    if (message.kind == RankMessageKind::kHello && !sender_) {
      const int rank = decode<RankHello>(message.body).rank;
      queue_->join(rank);
      sender_ = rank;
    } else if (message.kind != RankMessageKind::kFlush && sender_) {
      queue_->put(*sender_, std::move(message));
    }
  }

 private:
  const std::shared_ptr<RankMessageQueue> queue_;
  std::optional<int> sender_;
};

std::vector<int> sorted(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  return ranks;
}

}  // namespace

Mesh::Mesh(Rendezvous& rendezvous, int rank, int size, const GroupOptions& options)
    : Mesh(Bootstrap(rendezvous, rank, size, options.timeout), rank, size, options) {}

Mesh::Mesh(Bootstrap bootstrap, int rank, int size, GroupOptions options)
    : rank_(rank),
      timeout_(options.timeout),
      queue_(std::make_shared<RankMessageQueue>(size)),
      agent_(start_agent(bootstrap, std::move(options.agent))) {
  // Each collective makes a grant, and must not register the same memory again.
  agent_.let_keys_outlive_grants();
  const RankMessage hello{RankMessageKind::kHello, "", encode(RankHello{rank})};
  for (int distance = 1; distance < size; ++distance) {
    const int other = (rank + distance) % size;  // Each rank dials a different one first.
    try {
      peers_.emplace(other, agent_.connect(addresses_[other]));
      kRankApi.call(peer(other), hello);
    } catch (const Error&) {
      Status::current().within(text("rank ", other)).check();
    }
  }
  for (const auto& [other, connection] : peers_) {
    bootstrap.await(other, [&, &other = other, &connection = connection] {
      const bool connected = connection.connected();
      if (queue_->has_joined(other)) return true;
      if (!connected) throw ConnectionError("rank ", other, " left while the group was forming");
      return false;
    });
  }
}

Agent Mesh::start_agent(Bootstrap& bootstrap, AgentOptions options) {
  const std::string listen = bootstrap.choose_listen();
  if (options.listen == AgentOptions().listen || options.listen.empty()) options.listen = listen;
  std::optional<Agent> agent;
  const Status started = attempt([&] {
    options = complete_options(std::move(options));
    // Every collective ends with a revoke, which must not cut off a rank that merely paused.
    options.revoke_timeout = std::max(options.revoke_timeout, options.peer_timeout);
    // With CUDA IPC every collective would also end with an unmapping, which waits for the whole
    // GPU.
    if (options.gpu_path == "auto" || options.gpu_path == "any_ipc") options.gpu_path = "no_ipc";
    agent.emplace(std::move(options)).serve(std::string(kRankApi.name()), [queue = queue_] {
      return std::make_unique<RankMessageService>(queue);
    });
  });
  addresses_ = bootstrap.share_addresses(agent ? agent->address() : "", started);
  return agent.value();  // NOLINT(bugprone-unchecked-optional-access): a failure threw above.
}

std::string Mesh::next_step(const std::vector<int>& members) {
  if (const std::thread::id thread = reserved_for_;
      thread != std::thread::id() && thread != std::this_thread::get_id()) {
    throw InvalidArgumentError("the group is busy gathering a streamer's blocks (detach that, or ",
                               "make a second group)");
  }
  raised_ = {};
  Round& round = rounds_.back();
  if (rounds_.size() > 1 && !std::ranges::includes(round.members, sorted(members))) {
    throw InvalidArgumentError("inside a round, only its group and that group's subgroups work");
  }
  Checksum id;
  id.add(std::as_bytes(std::span(members)));
  return text(round.name, id.value(), '#', ++round.steps_taken[id.value()], '/');
}

void Mesh::enter_round(const std::vector<int>& members) {
  std::string name = next_step(members);
  rounds_.push_back({std::move(name), sorted(members)});
}

void Mesh::check_in_round(const std::vector<int>& members) const {
  if (rounds_.size() == 1 || rounds_.back().members != sorted(members)) {
    throw InvalidArgumentError("this group is not in a round, or not in the innermost");
  }
}

std::string Mesh::leave_round() {
  std::string name = std::move(rounds_.back().name);
  rounds_.pop_back();
  return name;
}

void Mesh::send_to_all(const std::vector<int>& members, const RankMessage& message) const {
  for (const int member : members) {
    if (member != rank_) kRankApi.send(peer(member), message);
  }
}

std::map<int, std::string> Mesh::collect(const std::vector<int>& members, RankMessageKind kind,
                                         const std::string& step) {
  std::vector<int> others = members;
  std::erase(others, rank_);
  std::map<int, std::string> bodies;
  raise(queue_->collect(others, kind, step, timeout_, bodies));
  return bodies;
}

void Mesh::check_failure(const std::vector<int>& members, const std::string& step) {
  raise(queue_->failure(members, step));
}

void Mesh::raise(const Status& failure) {
  // A close is this rank's own doing and its message names no rank, so it is not passed on as it
  // is.
  if (!failure.ok() && failure.code() != Code::kCancelled) raised_ = failure;
  failure.check();
}

void Mesh::report_failure(const std::vector<int>& members, const std::string& step,
                          const Status& failure, Code code) {
  const bool known = !raised_.ok() && failure.code() == raised_.code();
  const Status told =
      known ? raised_ : Status(code, text("rank ", rank_, " failed: ", failure.message()));
  send_to_all(members, {RankMessageKind::kFailure, step, told.serialize()});
}

std::shared_ptr<nccl::Communicator> Mesh::nccl() const {
  const std::scoped_lock lock(mutex_);
  return nccl_;
}

std::string Mesh::nccl_route() const {
  const std::scoped_lock lock(mutex_);
  return nccl_route_;
}

void Mesh::set_nccl(std::shared_ptr<nccl::Communicator> communicator, std::string route) {
  const std::scoped_lock lock(mutex_);
  nccl_.swap(communicator);
  nccl_route_ = std::move(route);
}

void Mesh::close() {
  std::call_once(closed_, [&] {
    const RankMessage flush{RankMessageKind::kFlush};
    // Hanging up could lose the last messages, which the other ranks may still need.
    for (const auto& [other, connection] : peers_) {
      if (!connection.connected()) continue;
      static_cast<void>(attempt([&, &to = connection] { kRankApi.call(to, flush); }));
    }
    queue_->close();
    if (started_nccl()) set_nccl(nullptr, "no NCCL (the group was closed)");
    agent_.close();
  });
}

}  // namespace towline
