#include <algorithm>

#include <towline/common/log.hpp>
#include <towline/common/system.hpp>
#include <towline/transport/backend/dma_buf_scope.hpp>
#include <towline/transport/backends/verbs/resources.hpp>

namespace towline::verbs {
namespace {

std::vector<std::string> names_of(const std::vector<std::shared_ptr<VerbsDevice>>& devices) {
  std::vector<std::string> names;
  names.reserve(devices.size());
  for (const auto& device : devices) names.push_back(device->name());
  return names;
}

bool is_on_gpu(const Span& span) { return span.owner->device() != nullptr; }

}  // namespace

VerbsResources::VerbsResources(std::vector<std::shared_ptr<VerbsDevice>> ports,
                               const AgentOptions& settings, Counters& counts)
    : devices(std::move(ports)),
      options(settings),
      counters(counts),
      locality(names_of(devices)),
      posting(devices, locality, options.streams > 0 ? options.streams : copying_cores()),
      watcher_(rails_loop, devices, [this] { notify_observers(); }) {
  watcher_.start();
}

PortTable VerbsResources::port_table() const {
  PortTable table{!options.nic.empty(), {}};
  for (const auto& device : devices) table.ports.push_back({*device->state()});
  return table;
}

void VerbsResources::add_observer(std::weak_ptr<PortObserver> observer) {
  rails_loop.post([this, observer = std::move(observer)] {
    if (observers_.size() == observers_.capacity()) {
      std::erase_if(observers_, [](const auto& each) { return each.expired(); });
    }
    observers_.push_back(observer);
  });
}

void VerbsResources::notify_observers() {
  for (const auto& observer : observers_) {
    if (const auto live = observer.lock()) live->ports_changed();
  }
}

std::vector<Zone> VerbsResources::zones(const Memory& memory) const {
  std::vector<Zone> found = locality.zones(memory);
  for (size_t port = 0; port < devices.size(); ++port) {
    const auto refuses = [&](const Device* gpu) { return devices[port]->refuses(*gpu); };
    if (std::ranges::none_of(memory.devices(), refuses)) continue;
    for (Zone& zone : found) zone.costs[port] = kUnreachable;
  }
  return found;
}

std::vector<std::optional<RegisteredMemory>> VerbsResources::register_on(
    std::span<const size_t> wanted, std::span<const Span> spans, Access access,
    Allocation* lifetime) const {
  const bool on_gpu = std::ranges::any_of(spans, is_on_gpu);
  std::vector<std::optional<RegisteredMemory>> registered(devices.size());
  std::vector<size_t> willing(wanted.begin(), wanted.end());
  Status refusal;
  const auto register_part = [&](std::span<const Span> part) {
    const DmaBufScope one_export;
    std::erase_if(willing, [&](size_t port) {
      const Status status = attempt([&] {
        registered[port] = devices[port]->registrations().acquire(part, access, lifetime);
      });
      if (status.ok()) return false;
      registered[port].reset();
      if (status.code() == Code::kConnection) return true;
      if (!on_gpu) status.check();
      refusal = status;
      return true;
    });
  };
  // Each export holds a descriptor until every port has used it, so many spans go in parts. The
  // last call then finds them all in the caches.
  constexpr size_t kSpansAtOnce = 64;
  if (on_gpu && wanted.size() > 1 && spans.size() > kSpansAtOnce) {
    for (size_t done = 0; done < spans.size(); done += kSpansAtOnce) {
      register_part(spans.subspan(done, std::min(kSpansAtOnce, spans.size() - done)));
    }
  }
  register_part(spans);
  if (willing.empty()) refusal.check();
  if (!refusal.ok() && !has_warned_.test_and_set()) {
    warn(refusal.within("some of a GPU's memory will take other ports than its nearest").message());
  }
  return registered;
}

void VerbsResources::stop() {
  // The setup threads post to the rails' loop, and that posts to the posting threads, so they stop
  // in that order.
  setup_threads.stop();
  watcher_.stop();
  rails_loop.stop();
  posting.stop();
}

}  // namespace towline::verbs
