#include <algorithm>
#include <utility>

#include <towline/common/debug.hpp>
#include <towline/common/log.hpp>
#include <towline/transport/backend/local_keys.hpp>
#include <towline/transport/backend/stretches.hpp>
#include <towline/transport/backends/verbs/dial_rail.hpp>
#include <towline/transport/backends/verbs/pairing.hpp>
#include <towline/transport/backends/verbs/rail_link.hpp>

namespace towline::verbs {
namespace {

using namespace std::chrono_literals;

// Once one rail works, `connect` waits this long for the others.
constexpr Duration kWaitForOtherRails = 250ms;
// While one of the target's ports is unused, the link asks whether the ports have changed. It asks
// soon after a change, since ports often change together, and then less and less often.
constexpr Duration kSoonestAsk = 250ms;
constexpr Duration kLatestAsk = 4s;

bool ends_within(const Event& event, Duration limit) {
  try {
    event.wait(limit);
  } catch (const TimeoutError&) {
    return false;
  }
  return true;
}

}  // namespace

RailLink::RailLink(VerbsResources& resources, LinkSetup setup)
    : resources_(resources),
      setup_(std::move(setup)),
      timer_(resources.rails_loop),
      table_(resources, *setup_.backlog, [this](size_t index, PortPair ports) {
        return std::make_shared<Rail>(resources_, setup_.backlog, weak_from_this(), index, ports);
      }) {}

template <class Step>
void RailLink::update(Step step) {
  resources_.rails_loop.post([self = shared_from_this(), step = std::move(step)] {
    const Status status = attempt([&] {
      {
        const std::scoped_lock lock(self->mutex_);
        if (self->closed_) return;
        step();
        self->settle();
      }
      for (const Task& followup : std::exchange(self->followups_, {})) followup();
    });
    if (status.ok()) return;
    self->followups_.clear();
    self->usable_.set(status);
    self->setup_.on_failure(status);
  });
}

void RailLink::connect() try {
  resources_.add_observer(weak_from_this());
  update([this] { ask_for_ports(); });
  const Duration limit = resources_.options.connect_timeout;
  if (!ends_within(usable_, limit)) {
    const std::string ports = describe();
    throw ConnectionError("no RDMA answer within ", format_duration(limit),
                          ports.empty() ? "" : text(" (", ports, ')'));
  }
  ends_within(all_tried_, kWaitForOtherRails);
} catch (...) {
  close();
  throw;
}

std::string RailLink::describe() const {
  const std::scoped_lock lock(mutex_);
  return table_.describe();
}

std::vector<RailStatus> RailLink::rails() const {
  const std::scoped_lock lock(mutex_);
  return table_.statuses();
}

std::any RailLink::import_keys(std::string_view keys, uint64_t size) {
  return GrantKeys::parse(keys, size);
}

// This registers on the caller's thread, since a posting thread must keep every link's queues fed.
void RailLink::prepare(Batch& batch) {
  const auto keys = std::make_shared<BatchKeys>(resources_.zones(batch.local));
  const std::vector<Span> spans = spans_to_register(batch);
  const auto find_nearest = [&] {
    const std::scoped_lock lock(mutex_);
    return spans.empty() ? std::vector<size_t>() : table_.nearest_live_ports(keys->zones);
  };
  std::vector<size_t> nearest = find_nearest();
  if (nearest.size() > 1 && !batch.local.on_device() &&
      resources_.locality.is_unplaced(keys->zones[0])) {
    // The first registration touches the pages, and so puts them on a node.
    resources_.register_on(std::span(nearest).first(1), spans, local_access(batch));
    keys->zones = resources_.zones(batch.local);
    nearest = find_nearest();
  }
  keys->ports = resources_.register_on(nearest, spans, local_access(batch));
  for (const size_t port : nearest) {
    if (keys->ports[port] || !batch.local.on_device()) continue;
    for (Zone& zone : keys->zones) zone.costs[port] = kUnreachable;
  }
  batch.hold = keys;
}

void RailLink::steer(Batch& batch, const Lease& lease) {
  const BatchKeys& ours = *std::any_cast<const std::shared_ptr<BatchKeys>&>(batch.hold);
  assign_affinities(batch, ours.zones, std::any_cast<const GrantKeys&>(lease.keys).zones,
                    [this](const PortCosts& here, const PortCosts& there) {
                      const std::scoped_lock lock(mutex_);
                      if (closed_) return Affinity::kAnyRail;
                      const auto [affinity, is_new] = table_.affinity_of(here, there);
                      if (is_new) update([] {});
                      return affinity;
                    });
}

void RailLink::wake(WakeScope scope) {
  const std::scoped_lock lock(mutex_);
  wake_rails(scope);
}

void RailLink::wake_rails(WakeScope scope) {
  const auto& records = table_.records();
  Rails live;
  for (size_t index = 0; index < records.size(); ++index) live[index] = records[index].is_up();
  const Rails woken = setup_.backlog->rails_to_wake(live, scope);
  for (size_t index = 0; index < records.size(); ++index) {
    if (woken[index]) records[index].rail->wake();
  }
}

void RailLink::settle() {
  const auto now = Clock::now();
  auto next = Clock::time_point::max();
  // A rail is dialed again only with news of the target's ports from after its pause.
  const Duration pause = std::clamp(ports_known_at_ - ports_changed_at_, kSoonestAsk, kLatestAsk);
  auto ask_at = table_.has_unused_remote_port() ? ports_known_at_ + pause : next;
  auto& records = table_.records();
  for (size_t index = 0; index < records.size(); ++index) {
    const RailRecord& record = records[index];
    if (record.wanted && record.phase == RailPhase::kDown) {
      if (record.redial_at <= ports_known_at_) {
        dial(index);
      } else {
        ask_at = std::min(ask_at, record.redial_at);
      }
    }
    if (!record.tried && record.awaited_until > now) next = std::min(next, record.awaited_until);
    if (record.slow_until > now) next = std::min(next, record.slow_until);
  }
  if (ask_at <= now) ask_for_ports();
  if (!is_asking_) next = std::min(next, ask_at);
  if (next != Clock::time_point::max()) {
    timer_.start(next - now, [self = shared_from_this()] { self->update([] {}); });
  }
  table_.assign_all();
  wake_rails(WakeScope::kAll);

  const auto is_in = [&](RailPhase phase) {
    return std::ranges::find(records, phase, &RailRecord::phase) != records.end();
  };
  const bool is_up = is_in(RailPhase::kUp);
  const bool all_tried = std::ranges::all_of(
      records, [](const RailRecord& record) { return record.tried || !record.wanted; });
  if (!has_connected_ && (is_up || (all_tried && !last_failure_.ok()))) {
    has_connected_ = is_up;
    followups_.emplace_back(
        [this, outcome = is_up ? Status() : last_failure_] { usable_.set(outcome); });
  }
  if (is_up && all_tried) followups_.emplace_back([this] { all_tried_.set(); });
  const bool is_lost = has_connected_ && !is_up && (unreachable_ || !is_in(RailPhase::kFencing));
  if (std::exchange(unreachable_, is_lost) != is_lost) {
    followups_.emplace_back(
        [this, why = is_lost ? last_failure_ : Status()] { setup_.on_reach(why); });
  }
}

void RailLink::ask_for_ports() {
  if (std::exchange(is_asking_, true)) return;
  followups_.emplace_back([this] {
    setup_.offer(kPortTableSlot, {}, [self = shared_from_this()](Status status, std::string reply) {
      self->update([link = self.get(), status = std::move(status), reply = std::move(reply)] {
        link->is_asking_ = false;
        link->ports_known_at_ = Clock::now();
        RailTable& table = link->table_;
        if (status.ok() && table.set_ports(decode<PortTable>(reply))) {
          link->ports_changed_at_ = link->ports_known_at_;
        }
        if (link->has_connected_ || table.has_candidates()) return;
        link->last_failure_ =
            status.ok()
                ? Status(Code::kConnection, explain_no_candidates(table.local(), table.remote()))
                : status;
      });
    });
  });
}

void RailLink::ports_changed() {
  update([this] {
    if (table_.set_ports(table_.remote())) ports_changed_at_ = Clock::now();
    for (const RailRecord& record : table_.records()) record.rail->check_port();
  });
}

void RailLink::dial(size_t index) {
  RailRecord& record = table_.records()[index];
  record.phase = RailPhase::kDialing;
  const auto self = shared_from_this();
  const auto made = std::make_shared<const RailDial>(
      RailDial{resources_, record.rail, table_.remote().ports[record.rail->ports().remote].value,
               [self, index](std::string_view offer, LinkSetup::OnAnswer on_answer) {
                 self->setup_.offer(index, offer, std::move(on_answer));
               },
               [self, index](const std::string& details) {
                 const std::scoped_lock lock(self->mutex_);
                 self->table_.records()[index].details = details;
               },
               [self, index](const Status& why) { self->rail_failed(index, why, false); }});
  followups_.emplace_back([made] { dial_rail(made); });
}

void RailLink::rail_came_up(size_t index) {
  update([this, index] {
    RailRecord& record = table_.records()[index];
    const std::string port = table_.local().ports[record.rail->ports().local].value.describe();
    TOWLINE_DEBUG("link to ", setup_.peer, ": rail ", index, " is up on ", port);
    if (record.backoff.has_worked()) {
      ++resources_.counters.rails_rejoined;
      followups_.emplace_back(
          [this, port] { inform(text("the rail to ", setup_.peer, " on ", port, " is back")); });
    }
    record.phase = RailPhase::kUp;
    record.tried = true;
    record.slow_until = {};
    record.backoff.came_up(Clock::now());
  });
}

void RailLink::rail_is_slow(size_t index) {
  update([this, index] {
    TOWLINE_DEBUG("link to ", setup_.peer, ": rail ", index, " is slow");
    table_.records()[index].slow_until = Clock::now() + resources_.options.rail_timeout;
  });
}

void RailLink::rail_failed(size_t index, const Status& why, bool carried) {
  update([this, index, why, carried] {
    TOWLINE_DEBUG("link to ", setup_.peer, ": rail ", index, " failed: ", why.message());
    RailRecord& record = table_.records()[index];
    record.problem = last_failure_ = why;
    if (!record.is_up()) {
      retry_later(index);
      return;
    }
    // A refusal or a lack of memory would be the same on every rail, so it fails the whole link.
    if (why.code() == Code::kAccess) throw ConnectionError(why.message());
    if (why.code() != Code::kConnection) why.check();
    record.phase = RailPhase::kFencing;
    record.backoff.died(Clock::now(), carried);
    followups_.emplace_back([this, index, why, rail = record.rail] {
      setup_.fence(index, [self = shared_from_this(), index, why, rail](const Status& fence,
                                                                        const std::string&) {
        if (fence.ok()) self->fenced(index, *rail, why);
      });
    });
  });
}

void RailLink::fenced(size_t index, Rail& rail, const Status& why) {
  ++resources_.counters.rails_lost;
  rail.put_back(why, [self = shared_from_this(), index, why] {
    self->update([link = self.get(), index] { link->retry_later(index); });
    warn(text("lost a rail to ", self->setup_.peer, ": ", why.message()));
  });
}

void RailLink::retry_later(size_t index) {
  RailRecord& record = table_.records()[index];
  record.phase = RailPhase::kDown;
  record.tried = true;
  record.redial_at = Clock::now() + record.backoff.next();
}

void RailLink::close() {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(closed_, true)) return;
  for (RailRecord& record : table_.records()) {
    record.phase = RailPhase::kDown;
    record.rail->close();
  }
  resources_.rails_loop.post([self = shared_from_this(), count = table_.records().size()] {
    self->timer_.cancel();
    // The connection may go on over another backend, so the target is asked to free its ends. If
    // there is no memory to ask, it keeps them until the connection closes.
    for (size_t index = 0; index < count; ++index) {
      static_cast<void>(attempt([&] {
        self->setup_.fence(index, [](const Status& /*fence*/, const std::string& /*answer*/) {});
      }));
    }
  });
}

}  // namespace towline::verbs
