#include <algorithm>

#include <towline/common/debug.hpp>
#include <towline/common/log.hpp>
#include <towline/transport/backend/local_keys.hpp>
#include <towline/transport/backends/verbs/rail_link.hpp>

namespace towline::verbs {
namespace {

using namespace std::chrono_literals;

// Once one rail works, `connect` waits this long for the others.
constexpr Duration kWaitForOtherRails = 250ms;

}  // namespace

RailLink::RailLink(VerbsResources& resources, LinkSetup setup)
    : resources_(resources), setup_(std::move(setup)) {
  while (rails_.size() < resources.devices.size()) {
    rails_.emplace_back(resources.loop, 4 * resources.rail_timeout());
  }
}

void RailLink::connect() {
  for (size_t index = 0; index < rails_.size(); ++index) dial(index);
  const auto ends_within = [](const Event& event, Duration limit) {
    try {
      event.wait(limit);
    } catch (const TimeoutError&) {
      return false;
    }
    return true;
  };
  try {
    const Duration limit = resources_.options.connect_timeout;
    if (!ends_within(usable_, limit)) {
      throw ConnectionError("no RDMA answer within ", format_duration(limit), " on ",
                            resources_.describe(kAllRails));
    }
    ends_within(all_tried_, kWaitForOtherRails);
  } catch (...) {
    close();
    throw;
  }
}

std::string RailLink::describe() const {
  const Rails alive = alive_;
  const std::string up = resources_.describe(alive);
  const std::string down = resources_.describe(~alive);
  return down.empty() ? up : text(up, up.empty() ? "" : "; ", "down: ", down);
}

std::any RailLink::import_keys(std::string_view keys, uint64_t size) {
  KeysByPort imported;
  for (Nested<KeyWindows>& windows : decode<VerbsKeys>(keys)) {
    std::optional<RemoteKeys>& of_port = imported.emplace_back();
    if (!windows.value.empty()) of_port.emplace(std::move(windows.value), size);
  }
  return imported;
}

void RailLink::prepare(Batch& batch) {
  batch.near = resources_.nearest(batch.local);
  const auto keys = std::make_shared<RegistrationsByRail::element_type>(rails_.size());
  // This registers on the caller's thread, since the posting loop must keep every link's queues
  // fed.
  for (size_t index = 0; index < rails_.size(); ++index) {
    if ((batch.near & alive_ & (Rails{1} << index)) == 0) continue;
    VerbsDevice& device = *resources_.devices[index];
    const Status status =
        attempt([&] { (*keys)[index] = register_local(batch, device.registrations()); });
    if (status.code() != Code::kConnection) status.check();
  }
  batch.hold = keys;
}

void RailLink::wake(WakeScope /*scope*/) {
  wakeup_.request<&RailLink::pump>(resources_.loop, *this);
}

void RailLink::pump() {
  ++turn_;
  for (const size_t kind : {0, 1}) {
    for (size_t step = 0; step < rails_.size(); ++step) {
      if (const auto queue = rails_[(turn_ + step) % rails_.size()].queues.at(kind)) queue->pump();
    }
  }
}

void RailLink::on_posting_loop(Task step) {
  resources_.loop.post([self = shared_from_this(), step = std::move(step)] {
    if (self->closed_) return;
    const Status status = attempt(step);
    if (status.ok()) return;
    self->usable_.set(status);
    self->setup_.on_failure(status);
  });
}

void RailLink::on_setup_loop(size_t index, Task step) {
  resources_.setup_loop.post([self = shared_from_this(), index, step = std::move(step)] {
    const Status status = attempt(step);
    if (!status.ok())
      self->on_posting_loop([self, index, status] { self->retry_later(index, status); });
  });
}

// Making and connecting queue pairs can block, so those steps run on the setup loop.
void RailLink::dial(size_t index) {
  on_setup_loop(index, [this, index] {
    const std::shared_ptr<VerbsDevice>& device = resources_.devices[index];
    if (!device->is_active()) throw ConnectionError(device->describe(), " is down");
    const auto pairs = std::make_shared<RailPairs>();
    for (auto& pair : *pairs) pair = std::make_unique<QueuePair>(device, QueuePairRole::kInitiator);
    const auto& [urgent, bulk] = *pairs;
    const Gid& gid = device->gid();
    const RailOffer offer{gid.address, gid.type, {urgent->address()}, {bulk->address()}};
    const auto self = shared_from_this();
    setup_.offer(index, encode(offer), [=](const Status& status, std::string reply) {
      self->on_setup_loop(index, [=, reply = std::move(reply)] {
        status.check();
        const auto answer = decode<RailAnswer>(reply);
        (*pairs)[0]->connect(answer.urgent.value, self->resources_.rail_timeout());
        (*pairs)[1]->connect(answer.bulk.value, self->resources_.rail_timeout());
        self->on_posting_loop([=] { self->attach(index, std::move(*pairs), answer.port_index); });
      });
    });
  });
}

void RailLink::attach(size_t index, RailPairs pairs, size_t target_port) {
  Rail& rail = rails_[index];
  const Status status = attempt([&] {
    for (const size_t kind : {0, 1}) {
      rail.queues.at(kind) =
          std::make_shared<SendQueue>(resources_, std::move(pairs.at(kind)), *this,
                                      SendQueueSetup{index, target_port, kind == 0});
    }
  });
  if (!status.ok()) {
    retry_later(index, status);
    return;
  }
  rail.probes_out = 2;
  for (const auto& queue : std::array(rail.queues)) queue->probe();
}

void RailLink::probe_returned(size_t index) {
  Rail& rail = rails_[index];
  if (--rail.probes_out > 0) return;
  alive_ |= Rails{1} << index;
  TOWLINE_DEBUG("link to ", setup_.peer, ": rail ", index, " is up on ",
                resources_.devices[index]->describe());
  if (rail.backoff.has_worked()) {
    ++resources_.counters.rails_rejoined;
    inform(text("the rail to ", setup_.peer, " on ", resources_.devices[index]->describe(),
                " is back"));
  }
  rail.backoff.came_up(Clock::now());
  record_attempt(index, {});
  if (std::exchange(unreachable_, false)) setup_.on_reach({});
  wake(WakeScope::kAll);
}

void RailLink::queue_failed(size_t index, const Status& why) {
  const auto self = shared_from_this();
  const Rails rail = Rails{1} << index;
  if ((alive_.fetch_and(~rail) & rail) == 0) {
    retry_later(index, why);
    return;
  }
  TOWLINE_DEBUG("link to ", setup_.peer, ": rail ", index, " failed: ", why.message());
  Rail& dead = rails_[index];
  dead.backoff.died(Clock::now(), std::ranges::any_of(dead.queues, &SendQueue::has_carried));
  shut(dead);
  // A refusal or a lack of memory would be the same on every rail, so it fails the whole link.
  if (why.code() != Code::kConnection) {
    setup_.on_failure(
        {why.code() == Code::kAccess ? Code::kConnection : why.code(), why.message()});
    return;
  }
  ++fences_out_;
  const Status asked = attempt([&] {
    setup_.fence(index, [self, index, why](const Status& fence, const std::string& /*answer*/) {
      if (fence.ok()) self->on_posting_loop([self, index, why] { self->fenced(index, why); });
    });
  });
  if (!asked.ok()) setup_.on_failure(asked);
}

void RailLink::fenced(size_t index, const Status& why) {
  ++resources_.counters.rails_lost;
  warn(text("lost a rail to ", setup_.peer, ": ", why.message()));
  for (Slice& slice : std::exchange(rails_[index].stranded, {})) {
    backlog().put_back(std::move(slice), why);
  }
  if (--fences_out_ == 0 && alive_ == 0) {
    unreachable_ = true;
    setup_.on_reach(why);
  }
  retry_later(index, why);
  pump();
}

void RailLink::retry_later(size_t index, const Status& why) {
  TOWLINE_DEBUG("link to ", setup_.peer, ": will redial rail ", index, ": ", why.message());
  Rail& rail = rails_[index];
  shut(rail);
  record_attempt(index, why);
  rail.retry.start(rail.backoff.next(), [self = shared_from_this(), index] {
    if (!self->closed_) self->dial(index);
  });
}

void RailLink::record_attempt(size_t index, const Status& outcome) {
  rails_[index].tried = true;
  const bool last = std::ranges::all_of(rails_, &Rail::tried);
  if (outcome.ok() || last) usable_.set(outcome);
  if (last) all_tried_.set();
}

void RailLink::shut(Rail& rail) {
  for (auto& queue : rail.queues) {
    if (queue) std::exchange(queue, nullptr)->shut(rail.stranded);
  }
}

void RailLink::close() {
  on_posting_loop([this] {
    closed_ = true;
    alive_ = 0;
    for (size_t index = 0; index < rails_.size(); ++index) {
      Rail& rail = rails_[index];
      rail.retry.cancel();
      shut(rail);
      for (Slice& slice : std::exchange(rail.stranded, {})) backlog().drop(std::move(slice));
    }
    // The connection may go on over another backend, so the target is asked to free its ends.
    for (size_t index = 0; index < rails_.size(); ++index) {
      // If there is no memory to ask, the target keeps its idle end until the connection closes.
      static_cast<void>(attempt([&] {
        setup_.fence(index, [](const Status& /*fence*/, const std::string& /*answer*/) {});
      }));
    }
  });
}

}  // namespace towline::verbs
