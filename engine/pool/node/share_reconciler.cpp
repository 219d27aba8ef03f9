#include <algorithm>
#include <utility>

#include <towline/common/background.hpp>
#include <towline/common/log.hpp>
#include <towline/common/random.hpp>
#include <towline/engine/pool/node/share_reconciler.hpp>

namespace towline::pooling {
namespace {

/// Inserts a new share at the position that `spec` gives.
void insert_share(std::vector<VersionRecord::Share>& shares, VersionRecord::Share share,
                  const CopySpec& spec) {
  const auto before = std::ranges::find_if(shares, [&](const VersionRecord::Share& other) {
    return other.node == spec.before_node && other.arc == spec.before_arc;
  });
  const bool found = before != shares.end();
  const auto entered = shares.insert(before, std::move(share));
  if (found && spec.supersedes != 0) std::rotate(entered + 1, entered + 2, shares.end());
}

/// A move that has not finished leaves a node with a share that lies within another. Until the
/// outer one is surplus, the inner one gives way to new versions.
void demote_nested(const VersionRecord& record, std::map<Arc, ShareRole>& roles) {
  for (auto& [inner, role] : roles) {
    for (const auto& [outer, outer_role] : roles) {
      const uint64_t start = (inner.first + record.extents() - outer.first) % record.extents();
      const bool nested = inner.count < outer.count && start + inner.count <= outer.count;
      if (nested && role == ShareRole::kReplica && outer_role != ShareRole::kSurplus)
        role = ShareRole::kSpare;
    }
  }
}

}  // namespace

ShareReconciler::ShareReconciler(NodeContext& node, bool restarted)
    : node_(node),
      restarted_(restarted),
      sweeping_("towline-sweep", node.period, [this] { run(); }),
      watching_versions_("towline-watch", node.period / 10, [this] { watch_versions(); }),
      watching_members_("towline-watch", node.period / 10, [this] { watch_members(); }) {}

void ShareReconciler::watch_versions() {
  const Status outcome = attempt([&] {
    versions_seen_ = node_.listings.await_change(keys::kChanged, std::exchange(versions_seen_, 0));
  });
  if (outcome.ok()) sweep();
  const std::scoped_lock lock(contact_mutex_);
  contact_ = outcome;
}

void ShareReconciler::watch_members() {
  const auto seen = node_.listings.await_change(keys::kNodes, std::exchange(members_seen_, 0));
  std::vector<NodeRecord> nodes = node_.directory.nodes();
  if (std::ranges::count(nodes, node_.self.id, &NodeRecord::id) == 0) {
    node_.directory.restore_leased_keys();
  } else {
    node_.set_members(std::move(nodes));
    members_seen_ = seen;
  }
  sweep();
}

Status ShareReconciler::contact() const {
  const std::scoped_lock lock(contact_mutex_);
  return contact_;
}

Event ShareReconciler::sweep() {
  stale_ = true;
  return sweeping_.poke();
}

void ShareReconciler::stop() {
  watching_members_.stop();
  watching_versions_.stop();
  sweeping_.stop();
}

void ShareReconciler::run() {
  forbid_slow_frees();  // Publishers wait for sweeps.
  pending_.merge(node_.shares.take_touched());
  if (!stale_.exchange(false) && pending_.empty()) return;
  try {
    // Other holders may be changing the same records, and the pause lets one of them win.
    for (int round = 0; !catch_up(); round = std::min(round + 1, 100)) {
      pause_interruptibly(std::chrono::microseconds(round * random_value<uint8_t>()));
    }
  } catch (...) {
    stale_ = true;
    throw;
  }
}

bool ShareReconciler::catch_up() {
  const Listings::DirectoryChanges changes = node_.listings.changes_since(swept_);
  const auto look_at = [&](uint8_t bucket) {
    for (const ContentId content : node_.shares.contents_in(bucket)) pending_.insert(content);
  };
  const bool registered_anew = changes.registration != registration_;
  if (registered_anew || changes.registration.member == 0) note_registration(changes.registration);
  if (const auto members = node_.members();
      std::exchange(members_, members) != members || registered_anew) {
    for (int bucket = 0; bucket <= UINT8_MAX; ++bucket) look_at(bucket);
  }
  std::ranges::for_each(changes.buckets, look_at);
  swept_ = changes.revision;
  if (retract_) {
    for (const VersionRecord& record : removed_) node_.listings.retract(record);
    retract_ = false;
  }

  // The held versions are found before their pins are read. Whatever is held by now was pinned
  // first, so that read cannot miss the pin.
  std::vector<HeldVersion> versions;
  std::erase_if(pending_, [&](ContentId content) {
    std::optional<HeldVersion> version = node_.shares.find(content);
    if (version) versions.push_back(std::move(*version));
    return !version;
  });
  // The newest is announced first, so that an old version is not taken for it meanwhile.
  std::ranges::sort(versions, std::greater{},
                    [](const HeldVersion& each) { return each.record->info.version; });
  bool done = true;
  for (std::span rest(versions); !rest.empty();) {
    const std::span batch = rest.first(std::min(rest.size(), Listings::kMaxUses));
    rest = rest.subspan(batch.size());
    std::vector<const VersionRecord*> records;
    for (const HeldVersion& version : batch) records.push_back(version.record.get());
    const auto uses = node_.listings.statuses_of(records, changes.registration);
    if (!uses) return false;
    for (size_t index = 0; index < batch.size(); ++index) {
      // Each version is released after its turn, since it keeps a dropped share's memory alive.
      const HeldVersion version = std::move(batch[index]);
      const Listings::ContentStatus& use = (*uses)[index];
      done = (use.listed ? reconcile_listed(version, *use.listed, use.revision)
                         : reconcile_unlisted(version, use.pinned)) &&
             done;
    }
  }
  return done;
}

void ShareReconciler::note_registration(Listings::NodeRegistration registration) {
  const auto now = Clock::now();
  if (registration_ || restarted_) settles_at_ = now + 2 * node_.period;
  // A version that was being kept for a pin gets a whole `peer_timeout` for that pin to come back.
  // Other versions have only until `settles_at_`.
  const auto is_unlisted = [](const HeldVersion& version) {
    return version.record->info.version == 0;
  };
  for (const HeldVersion& version : node_.shares.select(is_unlisted)) {
    // A draft's pin is not put back after a lapse.
    if (version.record->epoch == Epoch::kNone && registration_) continue;
    kept_until_[version.record->content] = now + node_.agent.options().peer_timeout;
  }
  retract_ = retract_ || (registration_ && registration_->epoch != registration.epoch);
  registration_ = registration;
}

VersionRecord ShareReconciler::with_own_shares(VersionRecord record,
                                               const HeldVersion& version) const {
  const NodeRecord& self = node_.self;
  // After a restart, the entries at this address are those of the node's previous run.
  std::erase_if(record.shares, [&](const VersionRecord::Share& share) {
    return share.address == self.address && !version.copies.contains(share.arc);
  });
  for (const auto& [arc, copy] : version.copies) {
    VersionRecord::Share own{self.id, self.address, arc, copy.file || copy.can_reread,
                             copy.is_damaged()};
    const auto entered =
        std::ranges::find_if(record.shares, [&](const VersionRecord::Share& share) {
          return share.address == own.address && share.arc == own.arc;
        });
    if (entered != record.shares.end()) {
      *entered = std::move(own);
    } else {
      insert_share(record.shares, std::move(own), copy.copy_spec.value_or(CopySpec{}));
    }
  }
  // Only the first holder that is not draining removes absent nodes' shares, so that the holders do
  // not contend for the record.
  const VersionRecord staying = staying_part(record, *members_);
  if (Clock::now() < settles_at() || staying.shares.empty() || staying.shares[0].node != self.id)
    return record;
  return record.where([&](const VersionRecord::Share& share) {
    const auto member = std::ranges::find(*members_, share.address, &NodeRecord::address);
    // A node that has only just joined may be missing from the list, and enters its share again.
    if (member != members_->end() && member->id == share.node) return true;
    return fewest_copies(staying, share.arc) < record.info.replicas;
  });
}

bool ShareReconciler::reconcile_listed(const HeldVersion& version, const VersionRecord& listed,
                                       Directory::Revision revision) {
  VersionRecord record = with_own_shares(listed, version);
  if (record.shares != listed.shares && !node_.listings.update(record, revision)) return false;
  const ContentId content = record.content;
  const VersionRecord staying = staying_part(record, *members_);
  const uint64_t nodes = std::ranges::count(*members_, false, &NodeRecord::leaving);
  const bool is_short =
      !staying.shares.empty() && staying.shares[0].node == node_.self.id &&
      fewest_copies(staying, record.whole()) < std::min(record.wanted_copies(), nodes);
  std::map<Arc, ShareRole> roles;
  for (const auto& [arc, copy] : version.copies) roles[arc] = role_of(staying, node_.self.id, arc);
  demote_nested(record, roles);
  store_record(version, std::move(record));
  node_.shares.edit(content, [&](HeldVersion& held) {
    held.short_since =
        is_short ? held.short_since.value_or(Clock::now()) : std::optional<Clock::time_point>();
    for (auto& [arc, copy] : held.copies) {
      const auto role = roles.find(arc);
      if (role == roles.end()) continue;
      copy.copy_spec.reset();
      if (std::exchange(copy.role, role->second) != role->second) copy.role_since = Clock::now();
    }
  });
  node_.shares.drop_if_empty(content);
  pending_.erase(content);
  kept_until_.erase(content);
  return true;
}

bool ShareReconciler::reconcile_unlisted(const HeldVersion& version, bool pinned) {
  constexpr size_t kRemembered = 1024;
  const ContentId content = version.record->content;
  if (version.record->info.version != 0 && !version.copies.empty()) {
    // The other holders enter their own shares.
    const auto is_own = [&](const VersionRecord::Share& share) {
      return share.address == node_.self.address;
    };
    VersionRecord record = with_own_shares(version.record->where(is_own), version);
    if (node_.listings.announce(record)) return false;
    record.shares.clear();
    if (!record.adopted) removed_.push_back(record);
    if (removed_.size() > kRemembered) removed_.pop_front();
    record = *version.record;
    record.info.version = 0;
    // Should the directory be lost, the file must not bring the version back.
    if (pinned || Clock::now() < settles_at()) store_record(version, std::move(record));
    node_.shares.edit(content, [](HeldVersion& held) { held.short_since.reset(); });
  }
  if (const auto kept = kept_until_.find(content); kept != kept_until_.end()) {
    if (!pinned && Clock::now() < kept->second) return true;
    kept_until_.erase(kept);
  }
  if (!pinned && Clock::now() >= settles_at()) node_.shares.drop(content);
  return true;
}

void ShareReconciler::store_record(const HeldVersion& version, VersionRecord record) {
  for (const auto& [arc, copy] : version.copies) {
    if (!copy.file) continue;
    const Status stamped = attempt([&, &file = *copy.file] { file.stamp(record); });
    if (!stamped.ok()) warn(stamped.message());
  }
  const auto current = std::make_shared<const VersionRecord>(std::move(record));
  node_.shares.edit(current->content, [&](HeldVersion& held) { held.record = current; });
}

}  // namespace towline::pooling
