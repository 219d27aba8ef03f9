#include <algorithm>
#include <utility>

#include <towline/common/log.hpp>
#include <towline/engine/pool/node/repairer.hpp>
#include <towline/engine/pool/protocol/placement.hpp>

namespace towline::pooling {
namespace {

std::vector<NodeRecord> staying_nodes(std::vector<NodeRecord> nodes) {
  std::erase_if(nodes, [](const NodeRecord& node) { return node.leaving; });
  return nodes;
}

}  // namespace

Repairer::Repairer(NodeContext& node, ShareReconciler& reconciler)
    : node_(node),
      reconciler_(reconciler),
      task_("towline-repair", node.period / 4, [this] { run(); }) {}

void Repairer::run() {
  if (node_.leaving || Clock::now() < reconciler_.settles_at() || !reconciler_.contact().ok())
    return;
  repair_all();
  // Rebalancing waits, so that the repairs and spare copies that this node allows come first.
  if (!rebalanced_ && Clock::now() - started_ > 3 * node_.period) rebalance();
}

void Repairer::repair_all() {
  // The delay lets a node that is restarting come back, and a burst of publishes pass.
  const auto due = Clock::now() - node_.period;
  std::vector<HeldVersion> versions = node_.shares.select([&](const HeldVersion& version) {
    return version.short_since && *version.short_since < due;
  });
  std::set<ContentId> contents;
  for (HeldVersion& version : versions) {
    contents.insert(version.record->content);
    version.copies.clear();  // The copies would keep alive the memory of a removed version.
  }
  std::erase_if(reported_, [&](ContentId content) { return !contents.contains(content); });
  const auto members = node_.members();
  const bool same = std::ranges::includes(last_short_, contents) && members == last_members_;
  last_short_ = contents;
  last_members_ = members;
  if (versions.empty() || (same && Clock::now() < next_try_)) return;
  pause_ = same ? std::min(2 * pause_, 16 * node_.period) : node_.period;
  next_try_ = Clock::now() + pause_;

  std::vector<NodeCapacity> candidates =
      query_capacities(node_.peers, staying_nodes(*members), SweepMode::kOnce, node_.reply_timeout);
  // Replicas come before spare copies, and newer versions before older ones.
  for (const bool spares : {false, true}) {
    for (auto next = versions.rbegin(); next != versions.rend() && !node_.leaving; ++next) {
      if (node_.members() != members) return;
      std::optional<HeldVersion> version = node_.shares.find(next->record->content);
      if (!version || !version->short_since) continue;
      version->copies.clear();
      const VersionRecord& record = *version->record;
      if (!repair(record, spares ? record.wanted_copies() : record.info.replicas, candidates))
        continue;
      reconciler_.sweep().wait();
      pause_ = node_.period;
    }
  }
}

bool Repairer::repair(const VersionRecord& record, uint64_t copies,
                      std::vector<NodeCapacity>& candidates) {
  const auto members = node_.members();
  const VersionRecord sources = staying_part(record, *members);
  const uint64_t fewest = fewest_copies(sources, record.whole());
  // A holder that is draining, or whose share is damaged, deals with that share itself.
  const auto is_busy = [&](const VersionRecord::Share& share) {
    const auto node = std::ranges::find(*members, share.node, &NodeRecord::id);
    return node != members->end() && (node->leaving || share.damaged);
  };
  if (fewest == 0 || fewest >= copies || std::ranges::any_of(record.shares, is_busy)) return false;

  const bool spare = copies > record.info.replicas;
  VersionRecord planned = sources;
  std::vector<NodeCapacity> left = candidates;
  const auto shares = plan_copies(planned, record.whole(), copies, left, !spare);
  const uint64_t reached = fewest_copies(planned, record.whole());
  if (reached < copies && spare) return false;  // A part of a spare copy saves nothing.
  if (reached < std::min<uint64_t>(copies, candidates.size()) &&
      reported_.insert(record.content).second) {
    warn(text("cannot repair ", record.describe(), ": the other nodes have no room for it"));
  }
  if (shares.empty()) return false;
  candidates = std::move(left);

  if (!spare)
    inform(
        text("repairing ", record.describe(), ", which has ", fewest, " of ", copies, " replicas"));
  std::vector<NodeCall> calls;
  calls.reserve(shares.size());
  for (const VersionRecord::Share& share : shares) {
    calls.emplace_back(share.address,
                       CopyShareRequest{sources, {.arc = share.arc, .displaces = !spare}});
  }
  for (const NodeReply& reply : call_nodes(node_.peers, calls)) {
    if (reply.status.ok()) continue;
    if (!spare) warn(reply.status.within("could not yet repair ", record.describe()).message());
    return false;
  }
  if (!spare) inform(text(record.describe(), " has ", reached, " of ", copies, " replicas again"));
  return true;
}

void Repairer::rebalance() {
  const std::vector<NodeRecord> nodes = staying_nodes(*node_.members());
  if (nodes.size() < 2) {
    rebalanced_ = !nodes.empty();
    return;
  }
  const std::vector<NodeCapacity> candidates =
      query_capacities(node_.peers, nodes, SweepMode::kOnce, node_.reply_timeout);
  const auto self = std::ranges::find(candidates, node_.self.id,
                                      [](const NodeCapacity& each) { return each.node.id; });
  const auto is_copying = [](const NodeCapacity& each) { return each.load.incoming > 0; };
  if (self == candidates.end() || std::ranges::any_of(candidates, is_copying)) return;
  std::vector<VersionRecord> records = node_.directory.records();
  for (VersionRecord& record : records) {
    const VersionRecord staying = staying_part(record, nodes);
    record = staying.where([&](const VersionRecord::Share& share) {
      return role_of(staying, share.node, share.arc) != ShareRole::kSurplus;
    });
  }
  std::ranges::stable_sort(records, std::greater{}, &VersionRecord::published);
  rebalanced_ = true;
  uint64_t moved = 0;
  for (const auto& [version, from, arc] : plan_moves(records, nodes, *self, joined_)) {
    const VersionRecord& record = records[version];
    const auto copy = [&, &share = from](const std::string& address, Arc part,
                                         uint32_t supersedes) {
      const NodeCall call(address,
                          CopyShareRequest{record, {part, share.node, share.arc, supersedes}});
      return !node_.leaving && call_nodes(node_.peers, {&call, 1})[0].status.ok();
    };
    // A share is dropped whole, so its node first makes a new one of the part that it keeps.
    const Arc rest{(arc.first + arc.count) % record.whole().count, from.arc.count - arc.count};
    if (rest.count > 0 && !copy(from.address, rest, 0)) continue;
    if (copy(node_.self.address, arc, 1)) moved += share_size(record, arc);
  }
  if (moved > 0)
    inform(text("took ", format_bytes(moved), " from the other nodes, as this node's part"));
}

}  // namespace towline::pooling
