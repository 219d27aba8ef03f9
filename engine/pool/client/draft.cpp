#include <algorithm>

#include <towline/common/steps.hpp>
#include <towline/engine/pool/client/bounce_transfer.hpp>
#include <towline/engine/pool/client/draft.hpp>
#include <towline/engine/pool/protocol/coverage.hpp>
#include <towline/engine/pool/protocol/placement.hpp>

namespace towline::pooling {
namespace {

std::vector<NodeCapacity> staying_capacities(PoolClient& client) {
  std::vector<NodeCapacity> candidates = client.query_capacities();
  std::erase_if(candidates, [](const NodeCapacity& each) { return each.node.leaving; });
  return candidates;
}

bool try_assign_shares(VersionRecord& draft, std::span<const NodeCapacity> candidates) {
  return attempt([&] { assign_shares(draft, candidates); }).ok();
}

/// Adds to `candidates` the room that a version's removal would give.
void credit_removal(std::span<NodeCapacity> candidates, const VersionRecord& version) {
  for (NodeCapacity& candidate : candidates) {
    if (!version.info.durable &&
        std::ranges::count(candidate.load.sharing_memory, version.content) > 0)
      continue;
    QuotaUsage& room = candidate.room_for(version);
    for (const VersionRecord::Share& share : version.shares) {
      if (share.node != candidate.node.id ||
          role_of(version, share.node, share.arc) != ShareRole::kReplica)
        continue;
      room.reclaimable = std::min(room.used, room.reclaimable + share_size(version, share.arc));
    }
  }
}

/// Removes the oldest versions that `keep` would remove anyway, if that makes room for the draft.
void remove_ahead(PoolClient& client, VersionRecord draft, uint64_t keep,
                  std::vector<NodeCapacity> candidates) {
  Directory& directory = client.directory();
  const std::vector<VersionRecord> listed = directory.records(draft.info.name);
  const std::vector<NodeRecord> nodes = directory.nodes();
  // The publish may yet fail, so the newest version stays, and must be readable.
  if (listed.size() < keep) return;
  if (fewest_copies(live_part(listed.back(), nodes), listed.back().whole()) == 0) return;
  const std::set<ContentId> pinned = directory.pinned();
  std::vector<uint64_t> numbers;
  for (const VersionRecord& old : std::span(listed).first(listed.size() - keep + 1)) {
    if (pinned.contains(old.content)) continue;
    numbers.push_back(old.info.version);
    credit_removal(candidates, staying_part(old, nodes));
    if (!try_assign_shares(draft, candidates)) continue;
    for (const uint64_t number : numbers) {
      const Status outcome =
          attempt_unless_interrupted([&] { directory.remove(draft.info.name, number); });
      if (outcome.code() != Code::kNotFound) outcome.check();
    }
    return;
  }
}

void place(PoolClient& client, VersionRecord& draft, std::optional<uint64_t> keep) {
  if (try_assign_shares(draft, staying_capacities(client))) return;
  // Just after the directory restarts, some nodes have yet to register and the others free nothing.
  // A patient sweep waits until that is over.
  client.query_capacities(SweepMode::kPatient);
  std::vector<NodeCapacity> candidates = staying_capacities(client);
  if (keep && *keep >= 2 && !try_assign_shares(draft, candidates)) {
    remove_ahead(client, draft, *keep, candidates);
    candidates = staying_capacities(client);
  }
  assign_shares(draft, candidates);
}

/// Gives a draft the nodes and arcs of `other`, so that each node has both versions of its extents.
/// Returns false if the two cannot be cut alike.
bool place_beside(VersionRecord& draft, const VersionRecord& other,
                  std::span<const NodeRecord> nodes) {
  VersionRecord placed = draft;
  std::set<NodeId> used;
  uint64_t places = 0;
  for (const VersionRecord::Share& share : staying_part(other, nodes).shares) {
    const bool is_whole = share.arc.count == other.extents();
    if (!is_whole && other.extents() != draft.extents()) return false;
    if (!used.insert(share.node).second) return false;
    places +=
        placed.shares.emplace_back(share.node, share.address, is_whole ? draft.whole() : share.arc)
            .arc.count;
    if (places >= draft.info.replicas * draft.extents()) break;
  }
  if (places != draft.info.replicas * draft.extents()) return false;
  if (fewest_copies(placed, placed.whole()) < draft.info.replicas) return false;
  draft = std::move(placed);
  return true;
}

}  // namespace

void check_publish(const PoolClient& client, const std::string& name,
                   const PublishOptions& options) {
  client.check_may("publish");
  VersionRecord::draft(name, Layout(), {}, options.replicas);
  if (options.keep == 0)
    throw InvalidArgumentError("`keep` counts the new version, so it is at least 1");
  uint64_t tag_bytes = 0;
  for (const auto& [key, value] : options.tags) tag_bytes += key.size() + value.size() + 1;
  if (tag_bytes > VersionRecord::kMaxTagBytes) {
    throw InvalidArgumentError("a version's tags hold at most ", VersionRecord::kMaxTagBytes,
                               " bytes in all, not ", tag_bytes);
  }
}

std::map<uint32_t, std::vector<Plan>> plans_by_share(const ExtentMap& extent_map, const Plan& plan,
                                                     bool in_steps) {
  const VersionRecord& record = extent_map.record();
  std::map<uint32_t, std::vector<Plan>> plans;
  for (const auto& [extent, part] : plan.split(Plan::Side::kDestination, record.extent_size)) {
    for (const ExtentMap::Replica replica : extent_map.replicas_of(extent)) {
      std::vector<Plan>& steps = plans[replica.share];
      if (steps.empty() || (in_steps && steps.back().nbytes() >= kStepBytes)) steps.emplace_back();
      add_in_slot(steps.back(), part, Plan::Side::kDestination, record, extent, replica.slot);
    }
  }
  return plans;
}

template <class Request>
Status VersionDraft::call_holders(const Request& request) {
  std::vector<NodeCall> calls;
  for (const auto& share : extent_map_->record().shares) calls.emplace_back(share.address, request);
  for (const NodeReply& reply : call_nodes(client_.peers(), calls)) {
    if (!reply.status.ok()) return reply.status;
  }
  return {};
}

VersionDraft::VersionDraft(PoolClient& client, const std::string& name, const Layout& layout,
                           uint64_t tensors, const PublishOptions& options, DraftOrigin origin)
    : client_(client), options_(options) {
  // Placement is retried, because a node may begin to drain, or give its room to another draft,
  // after it reported its load.
  constexpr int kPlacements = 3;
  check_publish(client, name, options);
  if (tensors == 0 && options.keep) {
    throw InvalidArgumentError(
        "there are no tensors, so nothing is published, and `keep` removes nothing");
  }
  const std::string serialized = layout.serialize();
  if (options.delta && origin.previous == ContentId{}) {
    const uint64_t digest = digest_of(serialized);
    std::optional<VersionRecord> newest;
    for (VersionRecord& listed : client.directory().records(name)) {
      if (listed.layout_digest == digest) newest = std::move(listed);
    }
    if (newest) origin.previous = newest->content;
    if (!origin.beside) origin.beside = std::move(newest);
  }
  for (int placement = origin.beside ? 0 : 1;; ++placement) {
    VersionRecord record = VersionRecord::draft(name, layout, serialized, options.replicas);
    record.info.tensors = tensors;
    record.info.durable = options.durable;
    record.info.tags = options.tags;
    record.spare_copy = options.spare_copy;
    record.delta = options.delta;
    record.previous = origin.previous;
    if (placement > 0 || !origin.beside ||
        !place_beside(record, *origin.beside, client.directory().nodes())) {
      place(client, record, options.keep);
    }
    pin_ = client.directory().pin_draft(record.content);
    extent_map_ = std::make_unique<const ExtentMap>(record);
    const Status refusal = origin.sources.empty()
                               ? call_holders(ReserveShareRequest{record, serialized})
                               : call_holders(ComposeShareRequest{
                                     record, serialized, origin.sources, origin.takes_changes});
    if (refusal.ok()) return;
    if (placement == kPlacements) refusal.check();
    pin_ = nullptr;
  }
}

VersionInfo VersionDraft::commit() {
  const VersionRecord& record = extent_map_->record();
  VersionInfo info = record.info;
  call_holders(SealShareRequest{record.content}).check();
  info.version =
      client_.directory().commit(record, *pin_, client_.highest_number(info.name), options_.keep);
  client_.note_seen(info);
  pin_ = nullptr;
  // The holders learn the number now, in case the directory is lost. The version stands even if
  // they do not.
  static_cast<void>(attempt([&] { call_holders(SweepRequest{SweepMode::kOnce}).check(); }));
  return info;
}

void write_draft(PeerCache& peers, const ExtentMap& extent_map, const Plan& plan,
                 const Memory& from, const PublishOptions& options,
                 const std::set<uint32_t>& skipped) {
  const VersionRecord& record = extent_map.record();
  auto plans = plans_by_share(extent_map, plan, options.progress != nullptr);
  for (const uint32_t share : skipped) plans.erase(share);
  for (const auto& [share, steps] : plans) peers.dial(record.shares[share].address);
  std::map<uint32_t, Peer> holders;
  for (const auto& [share, steps] : plans)
    holders.emplace(share, peers.connect(record.shares[share].address));
  const std::optional<Event> computed = gate_for(from);
  std::vector<Transfer> writes;
  for (auto& [share, steps] : plans) {
    for (Plan& step : steps) {
      const uint64_t bytes = step.nbytes();
      writes.push_back(holders.at(share).write_planned(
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
  // A share for which the node had no memory has no grant, so it is written through bounce buffers.
  auto write = writes.begin();
  for (const auto& [share, steps] : plans) {
    for (const Plan& step : steps) {
      Status outcome = write++->outcome();
      if (outcome.code() == Code::kNotFound) {
        const PlannedTransfer planned{from, step, false, computed, options.checksum};
        const uint32_t index = share;
        outcome = attempt_unless_interrupted([&] {
          write_through_bounce_buffers(holders.at(index), record, record.shares[index].arc,
                                       planned);
        });
        if (options.progress) options.progress->done += step.nbytes();
      }
      outcome.within(context).check();
    }
  }
}

}  // namespace towline::pooling
