#include <sys/socket.h>

#include <algorithm>

#include <towline/common/debug.hpp>
#include <towline/common/system.hpp>
#include <towline/transport/backend/local_keys.hpp>
#include <towline/transport/backend/stretches.hpp>
#include <towline/transport/backends/libfabric/link.hpp>

namespace towline::libfabric {

FabricLink::FabricLink(FabricResources& resources, LinkSetup setup)
    : resources_(resources),
      setup_(std::move(setup)),
      polls_(resources.loop),
      stalls_(resources.loop, resources.options.peer_timeout) {
  for (FabricDomain& domain : resources.domains) {
    senders_.emplace_back(domain, senders_.size(), resources.counters);
  }
}

void FabricLink::meet_target() {
  FabricOffer offer{resources_.choice.fabric, {}};
  for (const FabricSender& sender : senders_) offer.addresses.push_back(sender.address());
  ports_ = decode<FabricAnswer>(setup_.exchange(encode(offer))).ports;
  if (ports_.empty() || ports_.size() > LinkSetup::kSlots) {
    throw FormatError("the peer claims to have ", ports_.size(), " devices");
  }
  const DevicePairs pairs = even_pairs();
  for (size_t index = 0; index < senders_.size(); ++index)
    senders_[index].meet(ports_, pairs[index]);
  if (resources_.target_polls()) doorbell_ = setup_.open_stream();
}

void FabricLink::connect() {
  meet_target();
  wake(WakeScope::kAll);
  const AgentOptions& options = resources_.options;
  try {
    try {
      probed_.wait(options.connect_timeout);
    } catch (const TimeoutError&) {
      throw ConnectionError("no answer within ", format_duration(options.connect_timeout), " over ",
                            describe());
    }
  } catch (const ConnectionError& error) {
    close();
    throw ConnectionError(
        error.what(), resources_.choice.is_efa()
                          ? " (EFA needs a security group that allows all traffic within itself)"
                      : options.nic.empty()
                          ? " (with no EFA device and no `nic`, libfabric reaches only this host)"
                          : "");
  } catch (...) {
    close();
    throw;
  }
  TOWLINE_DEBUG("link to ", setup_.peer, ": every endpoint is up on ", describe());
}

DevicePairs FabricLink::even_pairs() const {
  return pair_devices(PortCosts(senders_.size()), PortCosts(ports_.size()));
}

std::vector<RailStatus> FabricLink::rails() const {
  const DevicePairs pairs = even_pairs();
  std::vector<RailStatus> listed;
  for (size_t index = 0; index < senders_.size(); ++index) {
    const FabricDomain& domain = resources_.domains[index];
    for (size_t port = 0; port < ports_.size(); ++port) {
      const uint64_t bytes = senders_[index].bytes_moved(port);
      if (bytes == 0 && std::ranges::count(pairs[index], port) == 0) continue;
      listed.push_back({.local_port = domain.name(),
                        .remote_port = printable(ports_[port].name),
                        .local_rate = domain.rate(),
                        .remote_rate = ports_[port].rate,
                        .details = resources_.choice.fabric,
                        .problem = {},
                        .bytes = bytes});
    }
  }
  return listed;
}

std::any FabricLink::import_keys(std::string_view keys, uint64_t size) {
  return FabricGrantKeys(decode<FabricKeys>(keys), size, ports_.size());
}

void FabricLink::prepare(Batch& batch) {
  const auto acquire = [&](RegistrationCache& cache, std::vector<Span> near) {
    return register_local({batch.direction, batch.grant, Memory(std::move(near)), {}}, cache);
  };
  batch.hold = std::make_shared<NearRegistrations>(
      resources_.register_near(batch.local, std::array{Region{0, batch.local.size()}}, acquire));
}

void FabricLink::steer(Batch& batch, const Lease& lease) {
  assign_affinities(
      batch, std::any_cast<const std::shared_ptr<NearRegistrations>&>(batch.hold)->zones,
      std::any_cast<const FabricGrantKeys&>(lease.keys).zones,
      [this](const auto& here, const auto& there) { return affinity_of(here, there); });
}

Affinity FabricLink::affinity_of(const PortCosts& here, const PortCosts& there) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(affinities_, [&](const SteeredPairs& known) {
    return known.here == here && known.there == there;
  });
  const auto affinity = static_cast<Affinity>(found - affinities_.begin() + 1);
  if (found != affinities_.end()) return affinity;
  Rails near;
  for (const size_t device : nearest_devices(here)) near.set(device);
  setup_.backlog->assign(affinity, near);
  affinities_.push_back({here, there, pair_devices(here, there)});
  return affinity;
}

const DevicePairs& FabricLink::pairs_of(Affinity affinity) {
  const std::scoped_lock lock(mutex_);
  return affinities_[static_cast<size_t>(affinity) - 1].pairs;
}

void FabricLink::wake(WakeScope /*scope*/) {
  wakeup_.request<&FabricLink::pump>(resources_.loop, *this);
}

bool FabricLink::busy() const {
  return !failed_ && std::ranges::any_of(senders_, &FabricSender::busy);
}

void FabricLink::pump() {
  if (failed_) return;
  const Status status = attempt([&] {
    bool reaped = false;
    for (size_t index = 0; index < senders_.size(); ++index) {
      FabricSender& sender = senders_[index];
      const bool has_reaped = sender.busy() && sender.reap(*setup_.backlog);
      if (has_reaped || !sender.busy()) responsive_.set(index);
      reaped |= has_reaped;
    }
    // One device's completions must not hide that another is stuck.
    if (responsive_.count() == senders_.size()) {
      stalls_.progress();
      responsive_.reset();
    }
    if (deal_slices() || reaped) polls_.note_activity();
    if (!busy()) {
      if (!std::exchange(connected_, true)) probed_.set();
      return;
    }
    ring_doorbell();
    polls_.poll_again<&FabricLink::pump>(*this);
    if (connected_) stalls_.watch(shared_from_this());
  });
  if (!status.ok()) fail(status);
}

bool FabricLink::deal_slices() {
  const Rails wanted = setup_.backlog->rails_to_wake(~Rails(), WakeScope::kAll);
  bool dealt = false;
  for (size_t passes = 0; passes < senders_.size();) {
    const size_t index = next_sender_;
    next_sender_ = (index + 1) % senders_.size();
    FabricSender& sender = senders_[index];
    std::optional<Slice> slice;
    if (sender.flush() && wanted[index]) slice = setup_.backlog->take(sender.limits());
    passes = slice ? 0 : passes + 1;
    if (!slice) continue;
    const DevicePairs& pairs = pairs_of(slice->affinity());
    sender.start(std::move(*slice), pairs[index]);
    sender.flush();
    dealt = true;
  }
  return dealt;
}

void FabricLink::ring_doorbell() {
  const auto now = Clock::now();
  if (!doorbell_ || now < rung_at_ + PollTimer::kEagerTime / 2) return;
  rung_at_ = now;
  // A full socket means that the target has rings left to hear.
  if (::send(doorbell_.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 && errno != EAGAIN) {
    throw ConnectionError("the peer hung up: ", errno_text(errno));
  }
}

void FabricLink::fail(const Status& why) {
  if (std::exchange(failed_, true)) return;
  TOWLINE_DEBUG("link to ", setup_.peer, ": an endpoint failed: ", why.message());
  if (!connected_) {
    probed_.set(why);
    return;
  }
  stalls_.after_grace([self = shared_from_this(), why] { self->setup_.on_failure(why); });
}

void FabricLink::close() {
  resources_.loop.post([self = shared_from_this()] { self->shut(); });
}

void FabricLink::shut() {
  failed_ = true;
  stalls_.cancel();
  polls_.cancel();
  doorbell_ = {};
  for (FabricSender& sender : senders_) sender.close(*setup_.backlog);
}

}  // namespace towline::libfabric
