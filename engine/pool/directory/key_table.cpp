#include <utility>

#include <towline/common/random.hpp>
#include <towline/engine/pool/base/routine.hpp>
#include <towline/engine/pool/directory/key_table.hpp>

namespace towline::pooling {

// From the clock, so that no revision seen before a restart means something after it.
KeyTable::KeyTable()
    : revision_(std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1)),
      forgotten_(revision_) {}

KeyStore::Snapshot KeyTable::read(const std::vector<Range>& ranges) {
  const std::scoped_lock lock(mutex_);
  Snapshot snapshot{revision_, {}};
  for (const Range& range : ranges) {
    auto first = values_.lower_bound(range.prefix);
    auto end = first;
    while (end != values_.end() && end->first.starts_with(range.prefix)) {
      ++end;
      if (range.pick == Range::Pick::kFirst) break;
    }
    if (range.pick == Range::Pick::kLast && first != end) first = std::prev(end);
    std::vector<Item>& items = snapshot.ranges.emplace_back();
    for (; first != end; ++first)
      items.push_back({first->first, first->second.bytes, first->second.revision});
  }
  return snapshot;
}

std::optional<KeyStore::Revision> KeyTable::write(const std::vector<Guard>& guards,
                                                  const std::vector<Change>& changes) {
  std::unique_lock lock(mutex_);
  for (const Guard& guard : guards) {
    const auto found = values_.find(guard.key);
    if ((found == values_.end() ? 0 : found->second.revision) != guard.revision)
      return std::nullopt;
  }
  for (const Change& change : changes) {
    if (change.lease != LeaseId::kNone && !leases_.contains(change.lease)) {
      throw NotFoundError("the lease has lapsed");
    }
  }
  return apply(changes, std::move(lock));
}

KeyStore::Revision KeyTable::apply(const std::vector<Change>& changes,
                                   std::unique_lock<std::mutex> lock) {
  constexpr size_t kRemembered = 4096;
  const Revision revision = ++revision_;
  std::vector<Event> due;
  for (const Change& change : changes) {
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
  for (; recent_.size() > kRemembered; recent_.pop_front()) forgotten_ = recent_.front().first;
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
  std::unique_lock lock(mutex_);
  const auto ended = leases_.extract(lease);
  if (!ended) return;
  std::vector<Change> deletions;
  for (const std::string& key : ended.mapped()) deletions.push_back({key});
  apply(deletions, std::move(lock));
}

Event KeyTable::watch(const std::string& prefix, Revision seen) {
  const std::scoped_lock lock(mutex_);
  bool changed = seen < forgotten_ || seen > revision_;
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
  const Status why{Code::kConnection, "the node is stopping"};
  std::unique_lock lock(mutex_);
  closed_ = why;
  const auto watches = std::exchange(watches_, {});
  lock.unlock();
  for (const auto& [prefix, watch] : watches) watch.set(why);
}

}  // namespace towline::pooling
