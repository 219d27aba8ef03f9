#include <sys/socket.h>

#include <towline/transport/backends/libfabric/responder.hpp>

namespace towline::libfabric {
namespace {

// A busy initiator rings at least once in each of its longest pauses, so this much silence means
// that it is idle.
constexpr Duration kPollAfterRing = 4 * PollTimer::kLongestPause;

}  // namespace

FabricResponder::FabricResponder(FabricResources& resources, const TargetEndpointSetup& setup)
    : resources_(resources), on_failure_(setup.on_failure), polls_(resources.loop) {
  const auto offer = decode<FabricOffer>(setup.offer);
  const std::string& own = resources.choice.fabric;
  if (offer.fabric != own) {
    const bool both_efa = resources.choice.is_efa() && offer.fabric.starts_with("efa");
    throw MismatchError("the peer's libfabric runs on ", own, ", not ", printable(offer.fabric),
                        both_efa ? " (set `nic` to efa on both sides)" : "");
  }
  if (offer.addresses.size() > LinkSetup::kSlots) {
    throw FormatError("a link has at most ", LinkSetup::kSlots, " devices");
  }
  for (FabricDomain& domain : resources.domains) {
    FabricEndpoint& endpoint = endpoints_.emplace_back(domain);
    // An EFA device serves RDMA only to addresses that the target has entered.
    for (const std::string& address : offer.addresses) endpoint.add_peer(address);
  }
}

FabricAnswer FabricResponder::answer() const {
  FabricAnswer made;
  for (const FabricDomain& domain : resources_.domains) {
    made.ports.push_back(
        {domain.name(), domain.rate(), endpoints_[made.ports.size()].address(), domain.sample()});
  }
  return made;
}

template <class Step>
void FabricResponder::guarded(const Step& step) {
  if (endpoints_.empty()) return;
  if (const Status status = attempt(step); !status.ok()) on_failure_(status);
}

void FabricResponder::listen(Descriptor doorbell) {
  guarded([&] { doorbell_.emplace(resources_.loop, std::move(doorbell)); });
  hear_doorbell();
}

void FabricResponder::hear_doorbell() {
  guarded([&] {
    if (!doorbell_) return;
    std::array<char, 4096> rings;
    const ssize_t heard = ::recv(doorbell_->descriptor(), rings.data(), rings.size(), 0);
    if (heard == 0 || (heard < 0 && errno != EAGAIN && errno != EINTR)) {
      doorbell_->close();
      return;
    }
    doorbell_->when_readable([self = shared_from_this()] { self->hear_doorbell(); });
    if (heard < 0) return;
    polls_.note_activity();
    poll();
  });
}

void FabricResponder::poll() {
  guarded([&] {
    std::array<fi_cq_entry, 1> unused;
    for (FabricEndpoint& endpoint : endpoints_) endpoint.poll(unused);
    if (polls_.quiet_time() < kPollAfterRing) polls_.poll_again<&FabricResponder::poll>(*this);
  });
}

void FabricResponder::close() {
  for (FabricEndpoint& endpoint : endpoints_) endpoint.close();
  endpoints_.clear();
  polls_.cancel();
  if (doorbell_) doorbell_->close();
}

}  // namespace towline::libfabric
