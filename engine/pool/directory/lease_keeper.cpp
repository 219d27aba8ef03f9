#include <span>
#include <utility>

#include <towline/engine/pool/directory/lease_keeper.hpp>

namespace towline::pooling {

LeaseKeeper::LeaseKeeper(KeyStore& store, Duration period)
    : store_(store), renewer_("towline-lease", period, [this] { renew_and_write(); }) {}

KeyStore::LeaseId LeaseKeeper::current_lease() {
  std::unique_lock lock(mutex_);
  while (lease_ == KeyStore::LeaseId::kNone) {
    lease_wanted_ = true;
    lock.unlock();
    renewer_.poke().wait();
    lock.lock();
  }
  return lease_;
}

std::optional<KeyStore::Revision> LeaseKeeper::put(
    const std::string& key, std::string value, const std::vector<KeyStore::KeyCondition>& guards,
    OnLeaseExpiry on_expiry) {
  for (bool retried = false;; retried = true) {
    const KeyStore::LeaseId lease = current_lease();
    std::optional<KeyStore::Revision> revision;
    try {
      revision = store_.write(guards, {{key, lease, value}});
    } catch (const NotFoundError&) {
      if (retried) throw;
      renewer_.poke().wait();
      continue;
    } catch (...) {
      release(key);  // The write may have been applied despite the error.
      throw;
    }
    if (!revision || on_expiry == OnLeaseExpiry::kForget) return revision;
    const std::scoped_lock lock(mutex_);
    if (lease != lease_) continue;  // The lease lapsed meanwhile, and this key was not restored.
    restorable_.emplace(key, std::move(value));
    return revision;
  }
}

void LeaseKeeper::update(const std::string& key, std::string value) {
  {
    const std::scoped_lock lock(mutex_);
    restorable_.at(key) = value;
    queued_.push_back({.key = key, .value = std::move(value)});
  }
  renewer_.poke();
}

void LeaseKeeper::release(const std::string& key) {
  {
    const std::scoped_lock lock(mutex_);
    restorable_.erase(key);
    queued_.push_back({key});
  }
  renewer_.poke();
}

void LeaseKeeper::flush() {
  if (const std::scoped_lock lock(mutex_); queued_.empty()) return;
  renewer_.poke().wait();
}

void LeaseKeeper::renew_and_write() {
  using LeaseId = KeyStore::LeaseId;
  std::unique_lock lock(mutex_);
  LeaseId lease = lease_;
  lock.unlock();
  if (lease != LeaseId::kNone && !store_.renew_lease(lease)) lease = LeaseId::kNone;

  lock.lock();
  lease_ = lease;
  if (lease == LeaseId::kNone) queued_.clear();
  std::vector<KeyStore::KeyChange> changes = queued_;
  const auto dequeued = std::ssize(changes);
  if (lease == LeaseId::kNone) {
    if (!std::exchange(lease_wanted_, false) && restorable_.empty()) return;
    for (const auto& [key, value] : restorable_) changes.push_back({.key = key, .value = value});
  }
  lock.unlock();
  if (lease == LeaseId::kNone) lease = store_.begin_lease();
  for (KeyStore::KeyChange& change : changes) change.lease = change.value ? lease : LeaseId::kNone;
  for (std::span rest(changes); !rest.empty();) {
    const auto batch = rest.first(std::min(rest.size(), KeyStore::kMaxBatch));
    store_.write({}, {batch.begin(), batch.end()});
    rest = rest.subspan(batch.size());
  }
  lock.lock();
  lease_ = lease;
  queued_.erase(queued_.begin(), queued_.begin() + dequeued);
}

void LeaseKeeper::close() {
  renewer_.stop();
  std::unique_lock lock(mutex_);
  const auto lease = std::exchange(lease_, KeyStore::LeaseId::kNone);
  lock.unlock();
  // If the store cannot be reached, the lease lapses by itself.
  if (lease != KeyStore::LeaseId::kNone)
    static_cast<void>(attempt([&] { store_.end_lease(lease); }));
}

}  // namespace towline::pooling
