#include <algorithm>
#include <numeric>

#include <towline/common/codec.hpp>
#include <towline/storage/memory/checksum.hpp>
#include <towline/transport/group/mesh.hpp>

namespace towline {
namespace {

constexpr std::string_view kService = "towline.group";

/// Takes one rank's letters. It is destroyed after the last, when that rank's connection ends.
class LetterBox final : public Service {
 public:
  explicit LetterBox(std::shared_ptr<Inbox> inbox) : inbox_(std::move(inbox)) {}
  LetterBox(const LetterBox&) = delete;
  LetterBox& operator=(const LetterBox&) = delete;
  ~LetterBox() override {
    if (sender_) inbox_->leave(*sender_);
  }

  std::string answer(std::string_view request) override {
    Letter letter = Letter::parse(request);
    if (letter.kind == Letter::Kind::kHello && !sender_) {
      const auto rank = Decoder(letter.body).get<int32_t>();
      inbox_->join(rank);
      sender_ = rank;
    } else if (letter.kind != Letter::Kind::kFlush && sender_) {
      inbox_->put(*sender_, std::move(letter));
    }
    return {};
  }

 private:
  std::shared_ptr<Inbox> inbox_;
  std::optional<int> sender_;
};

std::vector<int> sorted(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  return ranks;
}

}  // namespace

Mesh::Mesh(Rendezvous& rendezvous, int rank, int size, const GroupOptions& options)
    : Mesh(Meeting(rendezvous, rank, size, options.timeout), rank, size, options) {}

Mesh::Mesh(Meeting meeting, int rank, int size, GroupOptions options)
    : rank_(rank),
      timeout_(options.timeout),
      inbox_(std::make_shared<Inbox>(size)),
      agent_(start_agent(meeting, std::move(options.agent))),
      rounds_{{"", std::vector<int>(size)}} {
  // Each collective makes a grant, and must not register the same memory again.
  agent_.let_keys_outlive_grants();
  std::iota(rounds_[0].members.begin(), rounds_[0].members.end(), 0);
  const Letter hello{Letter::Kind::kHello, "", Encoder().put<int32_t>(rank).take()};
  for (int step = 1; step < size; ++step) {
    const int other = (rank + step) % size;  // So that they do not all start at one.
    try {
      peers_.emplace(other, agent_.connect(addresses_[other]));
      peer(other).call(kService, hello.serialize());
    } catch (const Error&) {
      Status::current().within(text("rank ", other)).check();
    }
  }
  for (const auto& [other, connection] : peers_) {
    meeting.await(other, [&, &other = other, &connection = connection] {
      const bool connected = connection.connected();
      if (inbox_->has_joined(other)) return true;
      if (!connected) throw ConnectionError("rank ", other, " left while the group was forming");
      return false;
    });
  }
}

Agent Mesh::start_agent(Meeting& meeting, AgentOptions options) {
  const std::string listen = meeting.choose_listen();
  if (options.listen == AgentOptions().listen || options.listen.empty()) options.listen = listen;
  std::optional<Agent> agent;
  const Status started = attempt([&] {
    options = complete_options(std::move(options));
    // Every collective ends with a revoke, which must not cut off a rank that merely paused.
    options.revoke_timeout = std::max(options.revoke_timeout, options.peer_timeout);
    // And would end with an unmapping, which waits for the whole GPU.
    if (options.gpu_path == "auto" || options.gpu_path == "any_ipc") options.gpu_path = "no_ipc";
    agent.emplace(std::move(options)).serve(std::string(kService), [inbox = inbox_] {
      return std::make_unique<LetterBox>(inbox);
    });
  });
  addresses_ = meeting.share_addresses(agent ? agent->address() : "", started);
  return agent.value();  // NOLINT(bugprone-unchecked-optional-access): else sharing has thrown.
}

std::string Mesh::next_step(const std::vector<int>& members) {
  if (const std::thread::id thread = reserved_for_;
      thread != std::thread::id() && thread != std::this_thread::get_id()) {
    throw InvalidArgumentError("the group is busy gathering a streamer's blocks (detach that, or ",
                               "make a second group)");
  }
  raised_ = {};
  Round& round = rounds_.back();
  if (!std::ranges::includes(round.members, sorted(members))) {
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

void Mesh::post(int rank, const Letter& letter) const {
  peer(rank).send(kService, letter.serialize());
}

std::map<int, std::string> Mesh::collect(const std::vector<int>& members, Letter::Kind kind,
                                         const std::string& step) {
  std::vector<int> others = members;
  std::erase(others, rank_);
  std::vector<std::string> bodies;
  raise(inbox_->collect(others, kind, step, timeout_, bodies));
  std::map<int, std::string> by_rank;
  for (size_t i = 0; i < others.size(); ++i) by_rank.emplace(others[i], std::move(bodies[i]));
  return by_rank;
}

void Mesh::check_failure(const std::string& step) { raise(inbox_->failure_of(step)); }

void Mesh::check_trouble(const std::vector<int>& members, const std::string& step) {
  raise(inbox_->trouble(members, step));
}

void Mesh::raise(const Status& failure) {
  // A close is this rank's own doing, and does not name it.
  if (!failure.ok() && failure.code() != Code::kCancelled) raised_ = failure;
  failure.check();
}

void Mesh::report(const std::vector<int>& members, const std::string& step, const Status& failure,
                  Code code) {
  const bool known = !raised_.ok() && failure.code() == raised_.code();
  const Status told =
      known ? raised_ : Status(code, text("rank ", rank_, " failed: ", failure.message()));
  for (const int member : members) {
    if (member != rank_) post(member, {Letter::Kind::kFailure, step, told.serialize()});
  }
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
    const Letter flush{Letter::Kind::kFlush};
    // Hanging up could lose the last letters, which the others may still need.
    for (const auto& [other, connection] : peers_) {
      if (!connection.connected()) continue;
      static_cast<void>(attempt([&, &to = connection] { to.call(kService, flush.serialize()); }));
    }
    inbox_->close();
    if (started_nccl()) set_nccl(nullptr, "no NCCL (the group was closed)");
    agent_.close();
  });
}

}  // namespace towline
