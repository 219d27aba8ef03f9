#include <algorithm>

#include <towline/common/log.hpp>
#include <towline/engine/pool/node/drainer.hpp>
#include <towline/engine/pool/protocol/placement.hpp>

namespace towline::pooling {

bool Drainer::drain(Duration timeout) {
  const auto deadline = Clock::now() + timeout;
  if (!node_.leaving.exchange(true)) {
    NodeRecord leaving = node_.self;
    leaving.leaving = true;
    node_.directory.update_node(leaving);
    const auto is_to_keep = [](const VersionRecord& /*record*/, const HeldCopy& copy) {
      return !copy.can_reread;
    };
    if (!node_.shares.select_copies(is_to_keep).empty())
      inform("draining, so that no version is lost");
  }
  // If the directory fails to answer once, the drain does not wait for it again.
  bool answered = true;
  const auto try_sweep = [&] {
    answered = answered && attempt_unless_interrupted([&] {
                             reconciler_.sweep().wait(2 * node_.period);
                           }).code() != Code::kTimeout;
  };
  try_sweep();
  preserve_all({});
  if (timeout > Duration::zero()) {
    // A version that would have survived a crash should survive one while this node is away.
    static_cast<void>(attempt_unless_interrupted([&] {
      const InterruptScope limited = give_up_after(deadline - Clock::now());
      preserve_all({.copies = 2, .even_from_disk = true});
    }));
  }
  bool needed = is_needed();
  if (needed && Clock::now() < deadline) {
    inform(text("serving for up to ", format_duration(timeout),
                " more, until nothing here is in use"));
  }
  for (; needed && Clock::now() < deadline; needed = is_needed()) {
    pause_interruptibly(std::chrono::milliseconds(100));
  }
  // A node that took something over may have gone since.
  try_sweep();
  std::set<ContentId> reported;
  std::vector<VersionInfo> at_stake;
  for (const auto& [record, why] : preserve_all({})) {
    if (!reported.insert(record->content).second) continue;
    at_stake.push_back(record->info);
    warn(why.within("no other node can take over ", record->describe(),
                    ", and it cannot be kept here")
             .message());
  }
  std::ranges::sort(at_stake, {},
                    [](const auto& info) { return std::tie(info.name, info.version); });
  try_sweep();
  const std::scoped_lock lock(mutex_);
  at_stake_ = std::move(at_stake);
  return !needed;
}

std::vector<VersionInfo> Drainer::at_stake() const {
  const std::scoped_lock lock(mutex_);
  return at_stake_;
}

void Drainer::preserve_draft(ContentId content) {
  const std::scoped_lock one_pass(pass_mutex_);
  DrainPass pass;
  const std::optional<HeldVersion> version = node_.shares.find(content);
  if (version)
    preserve(*version, pass).within("the node is leaving the pool (publish again)").check();
}

std::vector<HeldVersion> Drainer::in_order_of_need() const {
  // If the room runs out, replicas matter more than spare copies, and newer versions than older
  // ones.
  const auto is_sealed = [](const VersionRecord& /*record*/, const HeldCopy& copy) {
    return copy.sealed;
  };
  std::vector<HeldVersion> replicas = node_.shares.select_copies(is_sealed);
  std::ranges::reverse(replicas);
  std::vector<HeldVersion> spares = replicas;
  const auto members = node_.members();
  for (size_t index = 0; index < replicas.size(); ++index) {
    const VersionRecord live = live_part(*replicas[index].record, *members);
    const auto is_replica = [&](const auto& held) {
      return role_of(live, node_.self.id, held.first) == ShareRole::kReplica;
    };
    std::erase_if(replicas[index].copies, std::not_fn(is_replica));
    std::erase_if(spares[index].copies, is_replica);
  }
  std::ranges::move(spares, std::back_inserter(replicas));
  std::erase_if(replicas, [](const HeldVersion& version) { return version.copies.empty(); });
  return replicas;
}

Drainer::Failures Drainer::preserve_all(DrainPass pass) {
  const std::scoped_lock one_pass(pass_mutex_);
  Failures failures;
  std::set<ContentId> held;
  for (const HeldVersion& version : in_order_of_need()) {
    heed_interrupts_now();
    const VersionRecord& record = *version.record;
    held.insert(record.content);
    Status outcome = preserve(version, pass);
    // A version that has been removed is not lost, even if a reader still has it open.
    const bool removed = record.info.version == 0 && record.epoch != Epoch::kNone;
    if (!outcome.ok() && !removed) failures.emplace_back(version.record, std::move(outcome));
  }
  std::erase_if(held, [&](ContentId content) { return pass.only_here.contains(content); });
  elsewhere_ = std::move(held);
  if (pass.handed_over > 0)
    inform(text("handed ", format_bytes(pass.handed_over), " over to other nodes"));
  if (pass.written > 0) {
    inform(text("wrote ", format_bytes(pass.written), " to ",
                quote(node_.data_folder().path().native())));
  }
  return failures;
}

bool Drainer::is_on_other_disks(const VersionRecord& record, Arc arc, const DrainPass& pass) {
  ShareSurvey holders = ask_others(record, record.addresses(), pass);
  // For a node that has stopped already, the record is the last word.
  std::ranges::copy_if(record.shares, std::back_inserter(holders.all.shares),
                       [&](const VersionRecord::Share& share) {
                         return !share.damaged && holders.silent.contains(share.address);
                       });
  return fewest_copies(holders.all.where(&VersionRecord::Share::survives_restart), arc) > 0;
}

Status Drainer::preserve(const HeldVersion& version, DrainPass& pass) {
  const VersionRecord& record = *version.record;
  const uint64_t copies = std::min(pass.copies, record.wanted_copies());
  VersionRecord others = confirmed_copies(version, pass);
  const auto lacking = [&](uint64_t wanted) {
    std::vector<Arc> arcs;
    for (const auto& [arc, copy] : version.copies) {
      if (fewest_copies(others, arc) < wanted && !(copy.can_reread && copy.can_reread()))
        arcs.push_back(arc);
    }
    return arcs;
  };
  std::vector<Arc> in_memory_only = lacking(copies);
  std::erase_if(in_memory_only, [&](Arc arc) { return version.copies.at(arc).file != nullptr; });
  const std::vector<Arc> unreadable = pass.even_from_disk ? lacking(1) : std::vector<Arc>();
  for (const auto& [arcs, wanted] :
       {std::pair(unreadable, uint64_t{1}), {in_memory_only, copies}}) {
    if (arcs.empty()) continue;
    hand_over(version, arcs, others, wanted, pass);
    others = confirmed_copies(version, pass);
  }
  const auto is_elsewhere = [&](const auto& held) { return fewest_copies(others, held.first) > 0; };
  if (!std::ranges::all_of(version.copies, is_elsewhere)) pass.only_here.insert(record.content);
  Status failure;
  for (const Arc arc : lacking(copies)) {
    const Status kept = attempt_unless_interrupted([&] { keep_on_disk(version, arc, pass); });
    if (!kept.ok() && failure.ok() && copies == 1 && !is_on_other_disks(record, arc, pass))
      failure = kept;
  }
  return failure;
}

VersionRecord Drainer::confirmed_copies(const HeldVersion& version, DrainPass& pass) {
  const VersionRecord& record = *version.record;
  std::set<std::string> addresses = node_.staying_addresses(record);
  if (const auto recipients = recipients_.find(record.content); recipients != recipients_.end()) {
    addresses.insert(recipients->second.begin(), recipients->second.end());
  }
  ShareSurvey holders = ask_others(record, std::move(addresses), pass);
  pass.silent.merge(holders.silent);
  return std::move(holders.dependable);
}

ShareSurvey Drainer::ask_others(const VersionRecord& record, std::set<std::string> addresses,
                                const DrainPass& pass) {
  std::erase_if(addresses, [&](const std::string& address) {
    return address == node_.self.address || pass.silent.contains(address);
  });
  ShareSurvey holders = ask_holders(node_.peers, record, addresses, node_.reply_timeout);
  holders.silent.insert(pass.silent.begin(), pass.silent.end());
  return holders;
}

void Drainer::hand_over(const HeldVersion& version, std::span<const Arc> arcs, VersionRecord others,
                        uint64_t copies, DrainPass& pass) {
  const VersionRecord& record = *version.record;
  if (!pass.candidates) {
    std::vector<NodeRecord> nodes = *node_.members();
    std::erase_if(nodes, [&](const NodeRecord& node) {
      return node.leaving || node.id == node_.self.id || pass.silent.contains(node.address);
    });
    pass.candidates.emplace();
    static_cast<void>(attempt_unless_interrupted([&] {
      pass.candidates = query_capacities(node_.peers, nodes, SweepMode::kNone, node_.reply_timeout);
    }));
  }
  const uint16_t displaces = copies <= record.info.replicas ? 1 : 0;
  std::vector<NodeCall> calls;
  std::vector<uint64_t> sizes;
  for (const Arc arc : arcs) {
    VersionRecord planned = others;
    std::vector<NodeCapacity> left = *pass.candidates;
    const auto shares = plan_copies(planned, arc, copies, left, displaces != 0);
    if (fewest_copies(planned, arc) < copies) continue;  // The whole share goes to disk anyway.
    others = std::move(planned);
    pass.candidates = std::move(left);
    VersionRecord source = record;
    source.shares = {{node_.self.id, node_.self.address, arc}};
    for (const VersionRecord::Share& share : shares) {
      recipients_[record.content].insert(share.address);
      sizes.push_back(share_size(record, share.arc));
      const CopySpec spec{share.arc, node_.self.id, arc, /*supersedes=*/0, displaces, /*urgent=*/1};
      calls.emplace_back(share.address, CopyShareRequest{source, spec});
    }
  }
  const std::vector<NodeReply> replies = call_nodes(node_.peers, calls);
  for (size_t index = 0; index < calls.size(); ++index) {
    if (replies[index].status.ok()) {
      pass.handed_over += sizes[index];
    } else {
      std::erase_if(*pass.candidates, [&](const NodeCapacity& each) {
        return each.node.address == calls[index].address;
      });
    }
  }
}

void Drainer::keep_on_disk(const HeldVersion& version, Arc arc, DrainPass& pass) {
  const HeldCopy& copy = version.copies.at(arc);
  // An existing file is scanned once, since this is the last chance to repair it from memory.
  if (copy.file && (!copy.memory || checked_.contains(copy.file))) return;
  if (!copy.file || !copy.file->scan(nullptr)) {
    save_share(node_, evictor_, version, arc);
    pass.written += share_size(*version.record, arc);
  }
  node_.shares.edit(version.record->content, arc,
                    [&](const HeldCopy& held) { checked_.insert(held.file); });
}

bool Drainer::is_needed() try {
  const InterruptScope briefly = give_up_after(std::chrono::seconds(1));
  std::set<ContentId> pinned = node_.directory.pinned();
  // The pins themselves, and every draft's commit, need the node that embeds the directory.
  if (has_stores_() || (node_.table && !pinned.empty())) return true;
  const std::scoped_lock one_pass(pass_mutex_);
  return std::ranges::any_of(pinned, [&](ContentId content) {
    return !elsewhere_.contains(content) && node_.shares.find(content);
  });
} catch (const Error& error) {
  if (error.code() == Code::kCancelled) throw;
  // A version that was pinned can be read without the directory, so any peer may be a reader.
  const AgentStats stats = node_.agent.stats();
  return stats.peers_accepted > stats.peers_gone;
}

}  // namespace towline::pooling
