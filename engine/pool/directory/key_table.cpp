#include <algorithm>
#include <utility>

#include <towline/common/random.hpp>
#include <towline/engine/base/periodic_task.hpp>
#include <towline/engine/pool/directory/key_table.hpp>

namespace towline::pooling {

KeyTable::KeyTable(std::unique_ptr<KeyDatabase> database)
    : database_(std::move(database)),
      // Revisions start from the clock, so that one seen before a restart is never used again.
      revision_(std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1)),
      oldest_known_(revision_) {
  if (!database_) return;
  for (auto& [key, bytes] : database_->take_keys()) {
    values_.emplace(key, Value{std::move(bytes), revision_, LeaseId::kNone});
  }
  restored_ = !values_.empty();
}

KeyStore::Snapshot KeyTable::read(const std::vector<PrefixRange>& ranges) {
  const std::scoped_lock lock(mutex_);
  Snapshot snapshot{revision_, {}};
  for (const PrefixRange& range : ranges) {
    std::vector<Item>& items = snapshot.ranges.emplace_back();
    auto next = values_.lower_bound(range.prefix);
    const auto in_range = [&] {
      return next != values_.end() && next->first.starts_with(range.prefix);
    };
    // Only ASCII follows a prefix that is read with `kLast`, so '\xff' sorts after all its keys.
    if (range.which == WhichKeys::kLast && in_range()) {
      next = std::prev(values_.upper_bound(range.prefix + '\xff'));
    }
    for (; in_range(); ++next) {
      const auto& [key, value] = *next;
      if (value.revision > range.since) items.push_back({key, value.bytes, value.revision});
      if (range.which != WhichKeys::kAll) break;
    }
  }
  return snapshot;
}

bool KeyTable::guards_hold(const std::vector<KeyCondition>& guards,
                           const std::vector<KeyChange>& changes) const {
  for (const KeyCondition& guard : guards) {
    const auto found = values_.find(guard.key);
    if ((found == values_.end() ? 0 : found->second.revision) != guard.revision) return false;
  }
  for (const KeyChange& change : changes) {
    if (change.lease != LeaseId::kNone && !leases_.contains(change.lease)) {
      throw NotFoundError("the lease has lapsed");
    }
  }
  return true;
}

std::vector<KeyStore::KeyChange> KeyTable::changes_to_persist(
    const std::vector<KeyChange>& changes) const {
  std::vector<KeyChange> kept;
  for (const KeyChange& change : changes) {
    const auto old = values_.find(change.key);
    const bool was_kept = old != values_.end() && old->second.lease == LeaseId::kNone;
    if (change.value ? change.lease == LeaseId::kNone : was_kept) kept.push_back(change);
  }
  return kept;
}

std::optional<KeyStore::Revision> KeyTable::write(const std::vector<KeyCondition>& guards,
                                                  const std::vector<KeyChange>& changes) {
  std::unique_lock writing(write_mutex_, std::defer_lock);
  if (std::ranges::count(changes, LeaseId::kNone, &KeyChange::lease) > 0) writing.lock();
  std::unique_lock lock(mutex_);
  if (!guards_hold(guards, changes)) return std::nullopt;
  if (const auto kept = database_ ? changes_to_persist(changes) : std::vector<KeyChange>();
      !kept.empty()) {
    lock.unlock();
    database_->write(kept);
    lock.lock();
  }
  return apply(changes, std::move(lock));
}

KeyStore::Revision KeyTable::apply(const std::vector<KeyChange>& changes,
                                   std::unique_lock<std::mutex> lock) {
  constexpr size_t kRemembered = 4096;
  const Revision revision = ++revision_;
  std::vector<Event> due;
  for (const KeyChange& change : changes) {
    if (const auto old = values_.extract(change.key)) {
      const auto lease = leases_.find(old.mapped().lease);
      if (lease != leases_.end()) lease->second.erase(change.key);
    }
    if (change.value) {
      values_.emplace(change.key, Value{*change.value, revision, change.lease});
      if (change.lease != LeaseId::kNone) leases_[change.lease].insert(change.key);
    }
    recent_.emplace_back(revision, change.key);
    for (size_t length = 0; length <= change.key.size() && !watches_.empty(); ++length) {
      const auto found = watches_.find(std::string_view(change.key).substr(0, length));
      if (found != watches_.end()) due.push_back(watches_.extract(found).mapped());
    }
  }
  for (; recent_.size() > kRemembered; recent_.pop_front()) oldest_known_ = recent_.front().first;
  lock.unlock();
  for (const Event& watch : due) watch.set();
  return revision;
}

KeyStore::LeaseId KeyTable::begin_lease() {
  const auto lease = LeaseId{random_value<int64_t>() | 1};
  const std::scoped_lock lock(mutex_);
  leases_[lease];
  return lease;
}

bool KeyTable::renew_lease(LeaseId lease) {
  const std::scoped_lock lock(mutex_);
  return leases_.contains(lease);
}

void KeyTable::end_lease(LeaseId lease) {
  const std::scoped_lock writing(write_mutex_);
  std::unique_lock lock(mutex_);
  const auto ended = leases_.extract(lease);
  if (!ended) return;
  std::vector<KeyChange> deletions;
  for (const std::string& key : ended.mapped()) deletions.push_back({key});
  apply(deletions, std::move(lock));
}

Event KeyTable::watch(const std::string& prefix, Revision seen) {
  const std::scoped_lock lock(mutex_);
  bool changed = seen < oldest_known_ || seen > revision_;
  for (auto change = recent_.rbegin(); !changed && change != recent_.rend() && change->first > seen;
       ++change) {
    changed = change->second.starts_with(prefix);
  }
  if (!changed && closed_.ok()) return watches_[prefix].read_only();
  const Event already;
  already.set(closed_);
  return already.read_only();
}

void KeyTable::await_change(const std::string& prefix, Revision seen, Duration timeout) {
  wait_at_most(watch(prefix, seen), timeout);
}

void KeyTable::close() {
  const Status why = node_stopping();
  std::unique_lock lock(mutex_);
  closed_ = why;
  const auto watches = std::exchange(watches_, {});
  lock.unlock();
  for (const auto& [prefix, watch] : watches) watch.set(why);
}

}  // namespace towline::pooling
