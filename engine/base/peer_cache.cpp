#include <utility>

#include <towline/common/log.hpp>
#include <towline/engine/base/peer_cache.hpp>
#include <towline/engine/base/periodic_task.hpp>

namespace towline::pooling {

bool is_local_failure(const Status& why) {
  const Code code = why.code();
  return !why.from_peer() && (code == Code::kResource || code == Code::kCancelled ||
                              code == Code::kInvalidArgument || code == Code::kInternal);
}

std::optional<Peer> PeerCache::find(const std::string& address) {
  const std::scoped_lock lock(mutex_);
  const std::optional<Peer>& peer = contacts_[resolve(address)].peer;
  return peer && peer->connected() ? peer : std::nullopt;
}

Event PeerCache::dial(const std::string& address) {
  constexpr int kDialers = 4;
  if (process_.inherited())
    throw InvalidArgumentError("a forked child cannot use its parent's client");
  const std::scoped_lock lock(mutex_);
  Contact& contact = contacts_[resolve(address)];
  if (contact.dialing) return *contact.dialing;
  const Event done;
  if (closed_ || (contact.peer && contact.peer->connected())) {
    done.set(closed_ ? pool_closed() : Status());
    return done.read_only();
  }
  std::optional<Loop>& dialers = dialers_.at(contact.failed && resolve(address) != home_ ? 1 : 0);
  if (!dialers) dialers.emplace("towline-dial", kDialers);
  dialers->post([this, done, to = resolve(address)] { run_dial(to, done); });
  return contact.dialing.emplace(done.read_only());
}

void PeerCache::run_dial(const std::string& address, const Event& done) {
  std::optional<Peer> peer;
  const Status outcome = attempt([&] {
    if (closed_) pool_closed().check();
    const InterruptScope stoppable = heed_closing(closed_);
    peer = agent_.connect(address);
  });
  {
    const std::scoped_lock lock(mutex_);
    Contact& contact = contacts_[address];
    contact.peer.swap(peer);
    contact.dialing.reset();
    contact.failed = !outcome.ok();
    contact.reported = contact.reported && contact.failed;
  }
  done.set(outcome);
}

Peer PeerCache::connect(const std::string& address) {
  dial(address).wait();
  std::optional<Peer> peer = find(address);
  if (!peer) throw ConnectionError(resolve(address), " hung up as soon as it was reached");
  return std::move(*peer);
}

void PeerCache::close() {
  if (process_.inherited()) return;
  std::unique_lock lock(mutex_);
  if (closed_.exchange(true)) return;
  lock.unlock();
  for (std::optional<Loop>& dialers : dialers_) {
    if (dialers) dialers->stop();
  }
  lock.lock();
  const auto dropped = std::exchange(contacts_, {});
  lock.unlock();
}

void PeerCache::report_loss(const std::string& address, const Status& why) {
  if (is_local_failure(why)) {
    if (!reported_local_failure_.exchange(true))
      warn(why.within("using the other nodes").message());
    return;
  }
  std::unique_lock lock(mutex_);
  if (std::exchange(contacts_[resolve(address)].reported, true)) return;
  lock.unlock();
  warn(why.within(text("going on without the node at ", resolve(address))).message());
}

}  // namespace towline::pooling
