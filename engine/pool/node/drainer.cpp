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
    const auto is_to_keep = [](const Record& /*record*/, const HeldCopy& copy) {
      return !copy.can_reread;
    };
    if (!node_.shares.select_copies(is_to_keep).empty())
      inform("draining, so that no version is lost");
  }
  // A directory that has not answered once is not waited for again.
  bool answered = true;
  const auto try_sweep = [&] {
    answered = answered && attempt_unless_interrupted([&] {
                             sweeper_.sweep().wait(2 * node_.period);
                           }).code() != Code::kTimeout;
  };
  try_sweep();
  secure_all({});
  if (timeout > Duration::zero()) {
    // A version that would have survived a crash should survive one while this node is away.
    static_cast<void>(attempt_unless_interrupted([&] {
      const InterruptScope limited = give_up_after(deadline - Clock::now());
      secure_all({.copies = 2, .even_from_disk = true});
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
  std::map<ContentId, VersionInfo> at_stake;
  for (const auto& [record, why] : secure_all({})) {
    if (!at_stake.emplace(record->content, record->info).second) continue;
    warn(why.within("no other node can take over ", record->describe(),
                    ", and it cannot be kept here")
             .message());
  }
  try_sweep();
  const std::scoped_lock lock(mutex_);
  at_stake_ = std::move(at_stake);
  return !needed;
}

std::vector<VersionInfo> Drainer::at_stake() const {
  const std::scoped_lock lock(mutex_);
  std::vector<VersionInfo> infos;
  infos.reserve(at_stake_.size());
  for (const auto& [content, info] : at_stake_) infos.push_back(info);
  std::ranges::sort(infos, {},
                    [](const VersionInfo& info) { return std::tie(info.name, info.version); });
  return infos;
}

void Drainer::secure_draft(ContentId content) {
  const std::scoped_lock securing(securing_);
  Pass pass;
  const std::optional<Holding> holding = node_.shares.find(content);
  if (holding)
    secure(*holding, pass).within("the node is leaving the pool (publish again)").check();
}

std::vector<Holding> Drainer::in_order_of_need() const {
  // If the room runs out, replicas matter more than spare copies, and newer versions than older
  // ones.
  const auto is_sealed = [](const Record& /*record*/, const HeldCopy& copy) { return copy.sealed; };
  std::vector<Holding> replicas = node_.shares.select_copies(is_sealed);
  std::ranges::reverse(replicas);
  std::vector<Holding> spares = replicas;
  const auto members = node_.members();
  for (size_t index = 0; index < replicas.size(); ++index) {
    const Record live = live_part(*replicas[index].record, *members);
    const auto is_replica = [&](const auto& held) {
      return role_of(live, node_.self.id, held.first) == Role::kReplica;
    };
    std::erase_if(replicas[index].copies, std::not_fn(is_replica));
    std::erase_if(spares[index].copies, is_replica);
  }
  std::ranges::move(spares, std::back_inserter(replicas));
  std::erase_if(replicas, [](const Holding& holding) { return holding.copies.empty(); });
  return replicas;
}

Drainer::Failures Drainer::secure_all(Pass pass) {
  const std::scoped_lock securing(securing_);
  Failures failures;
  std::set<ContentId> held;
  for (const Holding& holding : in_order_of_need()) {
    heed_interrupts_now();
    const Record& record = *holding.record;
    held.insert(record.content);
    Status outcome = secure(holding, pass);
    // One that has been removed is not lost, even if a reader still has it open.
    const bool removed = record.info.version == 0 && record.epoch != Epoch::kNone;
    if (!outcome.ok() && !removed) failures.emplace_back(holding.record, std::move(outcome));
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

bool Drainer::is_on_other_disks(const Record& record, Arc arc, const Pass& pass) {
  Holders holders = ask_others(record, record.addresses(), pass);
  // For a node that has stopped already, the record is the last word.
  std::ranges::copy_if(record.shares, std::back_inserter(holders.all.shares),
                       [&](const Record::Share& share) {
                         return !share.damaged && holders.silent.contains(share.address);
                       });
  return fewest_copies(holders.all.where(&Record::Share::survives_restart), arc) > 0;
}

Status Drainer::secure(const Holding& holding, Pass& pass) {
  const Record& record = *holding.record;
  const uint64_t copies = std::min(pass.copies, record.wanted_copies());
  Record others = confirmed_copies(holding, pass);
  const auto lacking = [&](uint64_t wanted) {
    std::vector<Arc> arcs;
    for (const auto& [arc, copy] : holding.copies) {
      if (fewest_copies(others, arc) < wanted && !(copy.can_reread && copy.can_reread()))
        arcs.push_back(arc);
    }
    return arcs;
  };
  std::vector<Arc> in_memory_only = lacking(copies);
  std::erase_if(in_memory_only, [&](Arc arc) { return holding.copies.at(arc).file != nullptr; });
  const std::vector<Arc> unreadable = pass.even_from_disk ? lacking(1) : std::vector<Arc>();
  for (const auto& [arcs, wanted] :
       {std::pair(unreadable, uint64_t{1}), {in_memory_only, copies}}) {
    if (arcs.empty()) continue;
    hand_over(holding, arcs, others, wanted, pass);
    others = confirmed_copies(holding, pass);
  }
  const auto is_elsewhere = [&](const auto& held) { return fewest_copies(others, held.first) > 0; };
  if (!std::ranges::all_of(holding.copies, is_elsewhere)) pass.only_here.insert(record.content);
  Status failure;
  for (const Arc arc : lacking(copies)) {
    const Status kept = attempt_unless_interrupted([&] { keep_on_disk(holding, arc, pass); });
    if (!kept.ok() && failure.ok() && copies == 1 && !is_on_other_disks(record, arc, pass))
      failure = kept;
  }
  return failure;
}

Record Drainer::confirmed_copies(const Holding& holding, Pass& pass) {
  const Record& record = *holding.record;
  std::set<std::string> addresses = node_.staying_addresses(record);
  if (const auto recipients = recipients_.find(record.content); recipients != recipients_.end()) {
    addresses.insert(recipients->second.begin(), recipients->second.end());
  }
  Holders holders = ask_others(record, std::move(addresses), pass);
  pass.silent.merge(holders.silent);
  return std::move(holders.dependable);
}

Holders Drainer::ask_others(const Record& record, std::set<std::string> addresses,
                            const Pass& pass) {
  std::erase_if(addresses, [&](const std::string& address) {
    return address == node_.self.address || pass.silent.contains(address);
  });
  Holders holders = ask_holders(node_.roster, record, addresses, node_.patience);
  holders.silent.insert(pass.silent.begin(), pass.silent.end());
  return holders;
}

void Drainer::hand_over(const Holding& holding, std::span<const Arc> arcs, Record others,
                        uint64_t copies, Pass& pass) {
  const Record& record = *holding.record;
  if (!pass.vacancies) {
    std::vector<NodeRecord> nodes = *node_.members();
    std::erase_if(nodes, [&](const NodeRecord& node) {
      return node.leaving || node.id == node_.self.id || pass.silent.contains(node.address);
    });
    pass.vacancies.emplace();
    static_cast<void>(attempt_unless_interrupted(
        [&] { pass.vacancies = survey(node_.roster, nodes, Sweep::kNone, node_.patience); }));
  }
  const uint16_t displaces = copies <= record.info.replicas ? 1 : 0;
  std::vector<NodeCall> calls;
  std::vector<uint64_t> sizes;
  for (const Arc arc : arcs) {
    Record planned = others;
    std::vector<Vacancy> left = *pass.vacancies;
    const auto shares = plan_copies(planned, arc, copies, left, displaces != 0);
    if (fewest_copies(planned, arc) < copies) continue;  // It goes to disk whole anyway.
    others = std::move(planned);
    pass.vacancies = std::move(left);
    Record source = record;
    source.shares = {{node_.self.id, node_.self.address, arc}};
    for (const Record::Share& share : shares) {
      recipients_[record.content].insert(share.address);
      sizes.push_back(share_size(record, share.arc));
      calls.push_back(copy_call(share.address, source,
                                {.arc = share.arc,
                                 .before_node = node_.self.id,
                                 .before_arc = arc,
                                 .displaces = displaces,
                                 .urgent = 1}));
    }
  }
  const std::vector<NodeReply> replies = call_nodes(node_.roster, calls);
  for (size_t index = 0; index < calls.size(); ++index) {
    if (replies[index].status.ok()) {
      pass.handed_over += sizes[index];
    } else {
      std::erase_if(*pass.vacancies,
                    [&](const Vacancy& each) { return each.node.address == calls[index].address; });
    }
  }
}

void Drainer::keep_on_disk(const Holding& holding, Arc arc, Pass& pass) {
  const HeldCopy& copy = holding.copies.at(arc);
  // A file is read once, since this is the last chance to replace it from memory.
  if (copy.file && (!copy.memory || checked_.contains(copy.file))) return;
  if (!copy.file || !copy.file->scan(nullptr)) {
    save_share(node_, evictor_, holding, arc);
    pass.written += share_size(*holding.record, arc);
  }
  node_.shares.edit(holding.record->content, arc,
                    [&](const HeldCopy& held) { checked_.insert(held.file); });
}

bool Drainer::is_needed() try {
  const InterruptScope briefly = give_up_after(std::chrono::seconds(1));
  std::set<ContentId> pinned = node_.directory.pinned();
  // The pins themselves, and every draft's commit, need the node that embeds the directory.
  if (has_stores_() || (node_.table && !pinned.empty())) return true;
  const std::scoped_lock securing(securing_);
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
