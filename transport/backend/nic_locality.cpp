#include <algorithm>

#include <towline/common/error.hpp>
#include <towline/common/log.hpp>
#include <towline/storage/memory/device.hpp>
#include <towline/transport/backend/nic_locality.hpp>

namespace towline {

NicLocality::NicLocality(std::vector<std::string> nics) : nics_(std::move(nics)) {
  if (nics_.size() < 2) return;
  const Status status = attempt([&] { topology_.emplace(); });
  if (!status.ok()) warn(status.within("all NICs will count as equally near").message());
}

PortCosts NicLocality::costs(const Topology::MemoryPlace& place) const {
  PortCosts found(nics_.size());
  if (!topology_) return found;
  const std::scoped_lock lock(mutex_);
  if (const auto known = known_.find(place); known != known_.end()) return known->second;
  for (size_t port = 0; port < nics_.size(); ++port) {
    found[port] = static_cast<uint8_t>(topology_->distance(nics_[port], place));
  }
  return known_[place] = found;
}

PortCosts NicLocality::costs(const Device& device) const {
  return costs(Topology::PciDevice{device.bus_id()});
}

PortCosts NicLocality::costs_of_host(const Memory& memory) const {
  PortCosts least(nics_.size());
  if (!topology_ || topology_->node_count() == 1) return least;
  const std::vector nodes = topology_->locate(memory);
  if (!nodes.empty()) std::ranges::fill(least, kUnreachable);
  for (const Topology::NumaNode node : nodes) {
    std::ranges::transform(least, costs(node), least.begin(), std::ranges::min);
  }
  return least;
}

bool NicLocality::is_unplaced(const Zone& zone) const {
  // Host memory has costs of 0 only if its pages were not located, since 0 is a PCIe switch.
  return topology_ && topology_->node_count() > 1 && zone.costs.front() == 0;
}

std::vector<Zone> NicLocality::zones(const Memory& memory) const {
  if (!memory.on_device()) return {{memory.size(), costs_of_host(memory)}};
  const Device* current = memory.devices().front();
  if (memory.devices().size() == 1) return {{memory.size(), costs(*current)}};
  std::vector<Zone> found{{0, costs(*current)}};
  for (const Span& span : memory.spans()) {
    const Device* device = span.owner->device();
    if (device != nullptr && device != current && span.size > 0) {
      current = device;
      found.push_back({found.back().end, costs(*device)});
    }
    found.back().end += span.size;
  }
  return found;
}

void NicLocality::bind_thread_near(std::span<const size_t> ports) const {
  std::vector<std::string> names;
  for (const size_t port : ports) names.push_back(nics_[port]);
  if (topology_) topology_->bind_thread_near(names);
}

}  // namespace towline
