#include <utility>

#include <towline/engine/pool/directory/lease_keeper.hpp>

namespace towline::pooling {

LeaseKeeper::LeaseKeeper(KeyStore& store, Duration period)
    : store_(store), routine_("towline-lease", period, [this] { keep(); }) {}

KeyStore::LeaseId LeaseKeeper::current_lease() {
  std::unique_lock lock(mutex_);
  while (lease_ == KeyStore::LeaseId::kNone) {
    wanted_ = true;
    lock.unlock();
    routine_.poke().wait();
    lock.lock();
  }
  return lease_;
}

std::optional<KeyStore::Revision> LeaseKeeper::hold(const std::string& key, std::string value,
                                                    const std::vector<KeyStore::Guard>& guards,
                                                    AfterLapse after_lapse) {
  for (bool retried = false;; retried = true) {
    const KeyStore::LeaseId lease = current_lease();
    std::optional<KeyStore::Revision> revision;
    try {
      revision = store_.write(guards, {{key, value, lease}});
    } catch (const NotFoundError&) {
      if (retried) throw;
      routine_.poke().wait();
      continue;
    } catch (...) {
      release(key);  // It may have been put for all that.
      throw;
    }
    if (!revision || after_lapse == AfterLapse::kForget) return revision;
    const std::scoped_lock lock(mutex_);
    if (lease != lease_) continue;  // It lapsed meanwhile, and this was not among the restored.
    held_.emplace(key, std::move(value));
    return revision;
  }
}

void LeaseKeeper::update(const std::string& key, std::string value) {
  {
    const std::scoped_lock lock(mutex_);
    held_.at(key) = value;
    queued_.push_back({key, std::move(value)});
  }
  routine_.poke();
}

void LeaseKeeper::release(const std::string& key) {
  {
    const std::scoped_lock lock(mutex_);
    held_.erase(key);
    queued_.push_back({key});
  }
  routine_.poke();
}

void LeaseKeeper::flush() {
  if (const std::scoped_lock lock(mutex_); queued_.empty()) return;
  routine_.poke().wait();
}

void LeaseKeeper::keep() {
  using LeaseId = KeyStore::LeaseId;
  std::unique_lock lock(mutex_);
  LeaseId lease = lease_;
  lock.unlock();
  if (lease != LeaseId::kNone && !store_.renew_lease(lease)) lease = LeaseId::kNone;

  std::vector<KeyStore::Change> changes;
  lock.lock();
  lease_ = lease;
  if (lease == LeaseId::kNone) {
    queued_.clear();
    if (!std::exchange(wanted_, false) && held_.empty()) return;
    for (const auto& [key, value] : held_) changes.push_back({key, value});
    lock.unlock();
    lease = store_.begin_lease();
    for (KeyStore::Change& change : changes) change.lease = lease;
    store_.write_in_batches(changes);
    lock.lock();
    lease_ = lease;
    return;
  }
  changes = queued_;
  for (KeyStore::Change& change : changes) change.lease = change.value ? lease : LeaseId::kNone;
  lock.unlock();
  store_.write_in_batches(changes);
  lock.lock();
  queued_.erase(queued_.begin(), queued_.begin() + std::ssize(changes));
}

void LeaseKeeper::close() {
  routine_.stop();
  std::unique_lock lock(mutex_);
  const auto lease = std::exchange(lease_, KeyStore::LeaseId::kNone);
  lock.unlock();
  // Failing that, it lapses by itself.
  if (lease != KeyStore::LeaseId::kNone)
    static_cast<void>(attempt([&] { store_.end_lease(lease); }));
}

}  // namespace towline::pooling
