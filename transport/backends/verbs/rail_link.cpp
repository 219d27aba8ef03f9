#include <algorithm>

#include <towline/common/codec.hpp>
#include <towline/common/log.hpp>
#include <towline/transport/backend/local_keys.hpp>
#include <towline/transport/backends/verbs/rail_link.hpp>

namespace towline::verbs {
namespace {

using namespace std::chrono_literals;

// How long `connect` waits for the other rails, once one works.
constexpr Duration kStragglers = 250ms;

}  // namespace

RailLink::RailLink(Fabric& fabric, LinkSetup setup) : fabric_(fabric), setup_(std::move(setup)) {
  while (rails_.size() < fabric.devices.size()) {
    rails_.emplace_back(fabric.loop, 4 * fabric.rail_patience());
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
    const Duration limit = fabric_.options.connect_timeout;
    if (!ends_within(usable_, limit)) {
      throw ConnectionError("no RDMA answer within ", format_duration(limit), " on ",
                            fabric_.describe(kAllRails));
    }
    ends_within(all_tried_, kStragglers);
  } catch (...) {
    close();
    throw;
  }
}

std::string RailLink::describe() const {
  const Rails alive = alive_;
  const std::string up = fabric_.describe(alive);
  const std::string down = fabric_.describe(~alive);
  return down.empty() ? up : text(up, up.empty() ? "" : "; ", "down: ", down);
}

std::any RailLink::import_keys(std::string_view keys, uint64_t size) {
  GrantKeys imported;
  for (Decoder in(keys); !in.empty();) {
    std::optional<RemoteKeys>& of_port = imported.emplace_back();
    if (const std::string_view windows = in.get_string(); !windows.empty())
      of_port.emplace(windows, size);
  }
  return imported;
}

void RailLink::prepare(Batch& batch) {
  batch.near = fabric_.nearest(batch.local);
  const auto keys = std::make_shared<LocalKeys::element_type>(rails_.size());
  // On the caller's thread, since the loop's must keep every link's queues fed.
  for (size_t index = 0; index < rails_.size(); ++index) {
    if ((batch.near & alive_ & (Rails{1} << index)) == 0) continue;
    Device& device = *fabric_.devices[index];
    const Status status =
        attempt([&] { (*keys)[index] = register_local(batch, device.registrations()); });
    if (status.code() != Code::kConnection) status.check();
  }
  batch.hold = keys;
}

void RailLink::wake(WakeScope /*demand*/) { wakeup_.request<&RailLink::pump>(fabric_.loop, *this); }

void RailLink::pump() {
  ++turn_;
  for (const size_t kind : {0, 1}) {
    for (size_t step = 0; step < rails_.size(); ++step) {
      if (const auto queue = rails_[(turn_ + step) % rails_.size()].queues.at(kind)) queue->pump();
    }
  }
}

void RailLink::later(Task step) {
  fabric_.loop.post([self = shared_from_this(), step = std::move(step)] {
    if (self->closed_) return;
    const Status status = attempt(step);
    if (status.ok()) return;
    self->usable_.set(status);
    self->setup_.on_failure(status);
  });
}

void RailLink::on_mender(size_t index, Task step) {
  fabric_.mender.post([self = shared_from_this(), index, step = std::move(step)] {
    const Status status = attempt(step);
    if (!status.ok()) self->later([self, index, status] { self->give_up(index, status); });
  });
}

// Making and connecting queue pairs can block, so those steps run on the mender's thread.
void RailLink::dial(size_t index) {
  on_mender(index, [this, index] {
    const auto end = std::make_shared<RailEnd>(fabric_.devices[index]);
    setup_.offer(index, end->offer(),
                 [self = shared_from_this(), index, end](const Status& status, std::string answer) {
                   self->on_mender(index, [self, index, end, status, answer = std::move(answer)] {
                     status.check();
                     const size_t remote = end->connect(answer, self->fabric_.rail_patience());
                     self->later([=] { self->attach(index, std::move(*end), remote); });
                   });
                 });
  });
}

void RailLink::attach(size_t index, RailEnd end, size_t remote_device) {
  Rail& rail = rails_[index];
  const Status status = attempt([&] {
    for (const size_t kind : {0, 1}) {
      rail.queues.at(kind) = std::make_shared<SendQueue>(
          fabric_.loop, end.take_pair(kind), fabric_.bounce_pools[index],
          static_cast<Owner&>(*this), fabric_.counters,
          SendQueue::Setup{index, remote_device, kind == 0, fabric_.options.peer_timeout});
    }
  });
  if (!status.ok()) {
    give_up(index, status);
    return;
  }
  rail.probes_out = 2;
  for (const auto& queue : std::array(rail.queues)) queue->probe();
}

void RailLink::probe_returned(size_t index) {
  Rail& rail = rails_[index];
  if (--rail.probes_out > 0) return;
  alive_ |= Rails{1} << index;
  if (rail.backoff.has_worked()) {
    ++fabric_.counters.rails_rejoined;
    inform(
        text("the rail to ", setup_.peer, " on ", fabric_.devices[index]->describe(), " is back"));
  }
  rail.backoff.came_up(Clock::now());
  conclude(index, {});
  if (std::exchange(out_of_reach_, false)) setup_.on_reach({});
  wake(WakeScope::kAll);
}

void RailLink::queue_failed(size_t index, const Status& why) {
  const auto self = shared_from_this();
  const Rails rail = Rails{1} << index;
  if ((alive_.fetch_and(~rail) & rail) == 0) {
    give_up(index, why);
    return;
  }
  Rail& dead = rails_[index];
  dead.backoff.died(Clock::now(), std::ranges::any_of(dead.queues, &SendQueue::has_carried));
  shut(dead);
  // A refusal or a want of memory would be the same on every rail.
  if (why.code() != Code::kConnection) {
    setup_.on_failure(
        {why.code() == Code::kAccess ? Code::kConnection : why.code(), why.message()});
    return;
  }
  ++fences_out_;
  const Status asked = attempt([&] {
    setup_.fence(index, [self, index, why](const Status& fence, const std::string& /*answer*/) {
      if (fence.ok()) self->later([self, index, why] { self->fenced(index, why); });
    });
  });
  if (!asked.ok()) setup_.on_failure(asked);
}

void RailLink::fenced(size_t index, const Status& why) {
  ++fabric_.counters.rails_lost;
  warn(text("lost a rail to ", setup_.peer, ": ", why.message()));
  for (Slice& slice : std::exchange(rails_[index].stranded, {})) {
    backlog().put_back(std::move(slice), why);
  }
  if (--fences_out_ == 0 && alive_ == 0) {
    out_of_reach_ = true;
    setup_.on_reach(why);
  }
  give_up(index, why);
  pump();
}

void RailLink::give_up(size_t index, const Status& why) {
  Rail& rail = rails_[index];
  shut(rail);
  conclude(index, why);
  rail.retry.start(rail.backoff.next(), [self = shared_from_this(), index] {
    if (!self->closed_) self->dial(index);
  });
}

void RailLink::conclude(size_t index, const Status& outcome) {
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
  later([this] {
    closed_ = true;
    alive_ = 0;
    for (size_t index = 0; index < rails_.size(); ++index) {
      Rail& rail = rails_[index];
      rail.retry.cancel();
      shut(rail);
      for (Slice& slice : std::exchange(rail.stranded, {})) backlog().drop(std::move(slice));
    }
    // For a connection that goes on over another backend.
    for (size_t index = 0; index < rails_.size(); ++index) {
      // Without memory to ask, the owner keeps its idle end until the connection closes.
      static_cast<void>(attempt([&] {
        setup_.fence(index, [](const Status& /*fence*/, const std::string& /*answer*/) {});
      }));
    }
  });
}

}  // namespace towline::verbs
