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
  const std::optional<Peer>& peer = peers_[resolve(address)].peer;
  return peer && peer->connected() ? peer : std::nullopt;
}

Event PeerCache::dial(const std::string& address) {
  if (process_.inherited())
    throw InvalidArgumentError("a forked child cannot use its parent's client");
  const std::scoped_lock lock(mutex_);
  CachedPeer& cached = peers_[resolve(address)];
  if (cached.dialing) return *cached.dialing;
  const Event done;
  if (!closed_ && cached.peer && cached.peer->connected()) {
    done.set();
  } else if (dialers_.post([this, done, to = resolve(address)] { run_dial(to, done); })) {
    cached.dialing = done.read_only();
  } else {
    done.set(pool_closed());
  }
  return done.read_only();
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
    CachedPeer& cached = peers_[address];
    cached.peer.swap(peer);
    cached.dialing.reset();
    if (outcome.ok()) cached.loss_reported = false;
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
  if (process_.inherited() || closed_.exchange(true)) return;
  dialers_.stop();
  std::unique_lock lock(mutex_);
  const auto dropped = std::exchange(peers_, {});
  lock.unlock();
}

void PeerCache::report_loss(const std::string& address, const Status& why) {
  if (is_local_failure(why)) {
    if (!reported_local_failure_.exchange(true))
      warn(why.within("using the other nodes").message());
    return;
  }
  std::unique_lock lock(mutex_);
  if (std::exchange(peers_[resolve(address)].loss_reported, true)) return;
  lock.unlock();
  warn(why.within(text("going on without the node at ", resolve(address))).message());
}

}  // namespace towline::pooling
