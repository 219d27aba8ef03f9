#include <algorithm>

#include <towline/common/steps.hpp>
#include <towline/engine/pool/client/draft.hpp>
#include <towline/engine/pool/client/windows.hpp>
#include <towline/engine/pool/protocol/coverage.hpp>
#include <towline/engine/pool/protocol/placement.hpp>

namespace towline::pooling {
namespace {

std::vector<Vacancy> open_vacancies(Client& client) {
  std::vector<Vacancy> vacancies = client.survey();
  std::erase_if(vacancies, [](const Vacancy& each) { return each.node.leaving; });
  return vacancies;
}

bool try_apportion(Record& draft, std::span<const Vacancy> vacancies) {
  return attempt([&] { apportion(draft, vacancies); }).ok();
}

/// Adds to `vacancies` the room that a version's removal would give.
void credit_removal(std::span<Vacancy> vacancies, const Record& version) {
  for (Vacancy& vacancy : vacancies) {
    QuotaUsage& room = vacancy.room_for(version);
    for (const Record::Share& share : version.shares) {
      if (share.node != vacancy.node.id ||
          role_of(version, share.node, share.arc) != Role::kReplica)
        continue;
      room.reclaimable = std::min(room.used, room.reclaimable + share_size(version, share.arc));
    }
  }
}

/// Removes the oldest versions that `keep` would remove anyway, if that makes room for the draft.
void remove_ahead(Client& client, Record draft, uint64_t keep, std::vector<Vacancy> vacancies) {
  Directory& directory = client.directory();
  const std::vector<Record> listed = directory.records(draft.info.name);
  const std::vector<NodeRecord> nodes = directory.nodes();
  // The publish may yet fail, so the newest must be there to read.
  if (listed.size() < keep) return;
  if (fewest_copies(live_part(listed.back(), nodes), listed.back().whole()) == 0) return;
  const std::set<ContentId> pinned = directory.pinned();
  std::vector<uint64_t> numbers;
  for (const Record& old : std::span(listed).first(listed.size() - keep + 1)) {
    if (pinned.contains(old.content)) continue;
    numbers.push_back(old.info.version);
    credit_removal(vacancies, staying_part(old, nodes));
    if (!try_apportion(draft, vacancies)) continue;
    for (const uint64_t number : numbers) {
      const Status outcome =
          attempt_unless_interrupted([&] { directory.remove(draft.info.name, number); });
      if (outcome.code() != Code::kNotFound) outcome.check();
    }
    return;
  }
}

void place(Client& client, Record& draft, std::optional<uint64_t> keep) {
  if (try_apportion(draft, open_vacancies(client))) return;
  // Just after the directory's restart, some nodes have yet to register and others free nothing.
  client.survey(Sweep::kPatient);
  std::vector<Vacancy> vacancies = open_vacancies(client);
  if (keep && *keep >= 2 && !try_apportion(draft, vacancies)) {
    remove_ahead(client, draft, *keep, vacancies);
    vacancies = open_vacancies(client);
  }
  apportion(draft, vacancies);
}

Status first_failure(std::span<const NodeReply> replies) {
  for (const NodeReply& reply : replies) {
    if (!reply.status.ok()) return reply.status;
  }
  return {};
}

/// The plans that write to each share, in its offsets. With `in_steps`, each is kStepBytes or so.
std::map<uint32_t, std::vector<Plan>> plans_by_share(const ExtentMap& spread, const Plan& plan,
                                                     bool in_steps) {
  const Record& record = spread.record();
  std::map<uint32_t, std::vector<Plan>> plans;
  for (const auto& [extent, part] : plan.split(Plan::Side::kDestination, record.extent_size)) {
    for (const ExtentMap::Replica replica : spread.replicas_of(extent)) {
      std::vector<Plan>& steps = plans[replica.share];
      if (steps.empty() || (in_steps && steps.back().nbytes() >= kStepBytes)) steps.emplace_back();
      add_in_slot(steps.back(), part, Plan::Side::kDestination, record, extent, replica.slot);
    }
  }
  return plans;
}

}  // namespace

Draft::Draft(Client& client, const std::string& name, const Layout& layout, uint64_t tensors,
             const PublishOptions& options)
    : client_(client), options_(options) {
  // A node may begin to drain, or give its room to another draft, after it was surveyed.
  constexpr int kPlacements = 3;
  client.check_may("publish");
  if (options.keep == 0)
    throw InvalidArgumentError("`keep` counts the new version, so it is at least 1");
  const std::string serialized = layout.serialize();
  for (int placement = 1;; ++placement) {
    Record record = Record::draft(name, layout, serialized, options.replicas);
    record.info.tensors = tensors;
    record.info.durable = options.durable;
    record.spare_copy = options.spare_copy;
    place(client, record, options.keep);
    pin_ = client.directory().pin_draft(record.content);
    spread_ = std::make_unique<const ExtentMap>(record);
    const Status refusal = first_failure(tell_holders(
        node_request(Verb::kReserve).put_string(record.serialize()).put_string(serialized).take()));
    if (refusal.ok()) return;
    if (placement == kPlacements) refusal.check();
    pin_ = nullptr;
  }
}

std::vector<NodeReply> Draft::tell_holders(const std::string& request) {
  std::vector<NodeCall> calls;
  for (const Record::Share& share : spread_->record().shares)
    calls.push_back({share.address, request});
  return call_nodes(client_.roster(), calls);
}

VersionInfo Draft::commit() {
  const Record& record = spread_->record();
  VersionInfo info = record.info;
  first_failure(tell_holders(node_request(Verb::kSeal).put(record.content).take())).check();
  info.version =
      client_.directory().commit(record, *pin_, client_.highest(info.name), options_.keep);
  client_.saw(info);
  pin_ = nullptr;
  // The holders learn the number now, in case the directory is lost. The version stands even if
  // they do not.
  static_cast<void>(
      attempt([&] { tell_holders(node_request(Verb::kSweep).put(Sweep::kOnce).take()); }));
  return info;
}

void write_draft(PeerCache& roster, const ExtentMap& spread, const Plan& plan, const Memory& from,
                 const PublishOptions& options) {
  const Record& record = spread.record();
  auto plans = plans_by_share(spread, plan, options.progress != nullptr);
  for (const auto& [share, steps] : plans) roster.dial(record.shares[share].address);
  std::map<uint32_t, Peer> peers;
  for (const auto& [share, steps] : plans)
    peers.emplace(share, roster.connect(record.shares[share].address));
  const std::optional<Event> computed = gate_for(from);
  std::vector<Transfer> writes;
  for (auto& [share, steps] : plans) {
    for (Plan& step : steps) {
      const uint64_t bytes = step.nbytes();
      writes.push_back(peers.at(share).write_planned(
          record.grant(record.shares[share].arc),
          {from, record.info.durable ? step : std::move(step), false, computed, options.checksum}));
      if (!options.progress) continue;
      options.progress->total += bytes;
      writes.back().on_end([progress = options.progress, bytes](const Status& outcome) {
        if (outcome.ok()) progress->done += bytes;
      });
    }
  }
  const std::string context = text("cannot publish ", quote(record.info.name));
  const Transfer all = Transfer::all(writes, context);
  static_cast<void>(attempt_unless_interrupted([&] { all.finish(); }));
  if (!record.info.durable) all.outcome().check();
  // A share for which the node had no memory has no grant.
  auto write = writes.begin();
  for (const auto& [share, steps] : plans) {
    for (const Plan& step : steps) {
      Status outcome = write++->outcome();
      if (outcome.code() == Code::kNotFound) {
        const PlannedTransfer planned{from, step, false, computed, options.checksum};
        const uint32_t index = share;
        outcome = attempt_unless_interrupted([&] {
          write_through_windows(peers.at(index), record, record.shares[index].arc, planned);
        });
        if (options.progress) options.progress->done += step.nbytes();
      }
      outcome.within(context).check();
    }
  }
}

}  // namespace towline::pooling
