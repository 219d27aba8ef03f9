#include <towline/common/log.hpp>
#include <towline/transport/backends/verbs/fabric.hpp>

namespace towline::verbs {

Fabric::Fabric(std::vector<std::shared_ptr<Device>> ports, const AgentOptions& settings,
               Counters& counts)
    : devices(std::move(ports)), options(settings), counters(counts) {
  for (const auto& device : devices) {
    names_.push_back(device->name());
    bounce_pools.emplace_back(*device);
  }
  if (devices.size() < 2) return;
  const Status status = attempt([&] { topology_.emplace(); });
  if (!status.ok()) warn(status.within("all rails will count as equally near").message());
}

std::string Fabric::describe(Rails rails) const {
  std::string listed;
  for (size_t index = 0; index < devices.size(); ++index) {
    if ((rails >> index & 1U) != 0) {
      listed += text(listed.empty() ? "" : " + ", devices[index]->describe());
    }
  }
  return listed;
}

Rails Fabric::nearest(const Memory& memory) const {
  if (!topology_ || (topology_->node_count() == 1 && !memory.on_device())) return kAllRails;
  return topology_->nearest(names_, topology_->locate(memory));
}

}  // namespace towline::verbs
