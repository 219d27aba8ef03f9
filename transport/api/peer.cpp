#include <towline/storage/layout/pinned_mapping.hpp>
#include <towline/transport/initiator/connection.hpp>
#include <towline/transport/peer.hpp>

namespace towline {
namespace {

Transfer start(const std::shared_ptr<const void>& agent, Connection& connection,
               Direction direction, std::string&& grant, TensorSet&& local,
               TransferOptions options) {
  PrepareOptions what{std::move(options.remote_rows), std::move(options.local_rows), options.dim,
                      options.urgent, options.checksum};
  return connection.start(
      make_recycled<TransferSpec>(direction, std::move(grant), std::move(local), std::move(what)),
      {std::move(options.notice), std::move(options.after), options.timeout}, agent);
}

Transfer start_planned(const std::shared_ptr<const void>& agent, Connection& connection,
                       Direction direction, std::string&& grant, PlannedTransfer planned) {
  auto checked = [reads = direction == Direction::kRead, here = planned.local.size(),
                  plan = std::move(planned.plan)](const Lease& lease) {
    const uint64_t there = lease.layout.nbytes();
    if (!plan.fits(reads ? there : here, reads ? here : there)) {
      throw MismatchError("the plan reaches past the ", there, " bytes there or the ", here,
                          " here");
    }
    return plan;
  };
  return connection.start(
      make_recycled<TransferSpec>(direction, std::move(grant), std::move(planned.local),
                                  TransferSpec::Planning(std::move(checked)), planned.urgent,
                                  planned.checksum, planned.once),
      {.after = std::move(planned.after)}, agent);
}

}  // namespace

Peer::Peer(std::shared_ptr<const void> agent, const std::shared_ptr<Connection>& connection)
    : agent_(std::move(agent)),
      // Peers share a reference count of their own, so that the last Peer is noticed even while
      // transfers still hold the connection.
      connection_(connection.get(), [connection](Connection*) { connection->close_when_idle(); }) {}

const std::string& Peer::address() const { return connection_->address(); }
std::string Peer::backend() const { return connection_->route().backend(); }
std::string Peer::route() const {
  return connection_->route().describe() + connection_->device_paths().describe();
}
bool Peer::connected() const { return connection_->is_open(); }
std::string format_line_rate(uint64_t bytes_per_second) {
  return text(static_cast<double>(bytes_per_second) * 8 / 1e9, " Gb/s");
}

std::vector<RailStatus> Peer::rails() const { return connection_->route().link().rails(); }

bool Peer::registers_memory() const { return connection_->route().link().registers_memory(); }

Transfer Peer::read(std::string grant, TensorSet into, TransferOptions options) const {
  into.memory().note_write();
  return start(agent_, *connection_, Direction::kRead, std::move(grant), std::move(into),
               std::move(options));
}

Transfer Peer::write(std::string grant, TensorSet from, TransferOptions options) const {
  return start(agent_, *connection_, Direction::kWrite, std::move(grant), std::move(from),
               std::move(options));
}

Transfer Peer::read_planned(std::string grant, PlannedTransfer planned) const {
  return start_planned(agent_, *connection_, Direction::kRead, std::move(grant),
                       std::move(planned));
}

Transfer Peer::write_planned(std::string grant, PlannedTransfer planned) const {
  return start_planned(agent_, *connection_, Direction::kWrite, std::move(grant),
                       std::move(planned));
}

std::shared_ptr<Allocation> Peer::map(std::string grant) const {
  const auto mapped = std::make_shared<std::shared_ptr<Allocation>>();
  const TransferSpec::Planning map_it = [mapped,
                                         connection = connection_.get()](const Lease& lease) {
    if (const auto& said = lease.reachability) {
      throw NotFoundError(said->on_gpu ? "it is on a GPU" : said->obstacle);
    }
    *mapped = connection->route().link().map(lease.keys);
    return Plan();
  };
  connection_
      ->start(std::make_shared<TransferSpec>(Direction::kRead, std::move(grant), Memory(), map_it,
                                             false),
              {}, agent_, Operation::OperationGoal::kPlanOnly)
      .finish();
  return *mapped;
}

std::optional<PinnedRead> Peer::find_pinned(std::string_view grant, Plan plan) const {
  connection_->runtime().check_process();
  const std::shared_ptr<const Lease> lease = connection_->held_lease(grant);
  if (!lease || !lease->pinned) return std::nullopt;
  std::optional<Memory> source = lease->pinned->find(plan);
  if (!source) return std::nullopt;
  return PinnedRead{std::move(plan), std::move(*source)};
}

void Peer::count_pinned_read(uint64_t bytes) const {
  Counters& counters = connection_->runtime().counters();
  counters.bytes_read += bytes;
  counters.bytes_ipc += bytes;
}

Prepared Peer::prepare_read(std::string grant, TensorSet into, PrepareOptions options) const {
  return {agent_, connection_,
          std::make_shared<TransferSpec>(Direction::kRead, std::move(grant), std::move(into),
                                         std::move(options))};
}

Prepared Peer::prepare_write(std::string grant, TensorSet from, PrepareOptions options) const {
  return {agent_, connection_,
          std::make_shared<TransferSpec>(Direction::kWrite, std::move(grant), std::move(from),
                                         std::move(options))};
}

std::string Peer::call(std::string_view service, std::string_view request) const {
  const auto answer = std::make_shared<std::string>();
  ask(service, request, answer).wait();
  return std::move(*answer);
}

Event Peer::ask(std::string_view service, std::string_view request,
                std::shared_ptr<std::string> answer) const {
  connection_->runtime().check_process();
  const Event answered;
  connection_->request(CallRequest{service, request},
                       [&peer = address(), answered, answer = std::move(answer)](
                           const Status& status, std::string reply) {
                         if (answer) *answer = std::move(reply);
                         answered.set(status.within(peer));
                       });
  return answered.read_only();
}

void Peer::send(std::string_view service, std::string_view request) const {
  if (connected()) ask(service, request);
}

void Peer::close() const { connection_->close({Code::kCancelled, "the connection was closed"}); }

}  // namespace towline
