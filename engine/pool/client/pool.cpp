#include <towline/engine/pool/client/client.hpp>
#include <towline/engine/pool/pool.hpp>

namespace towline {
namespace {

AgentOptions without_listener(AgentOptions options) {
  options.listen.clear();
  return options;
}

}  // namespace

Pool::Pool(std::string_view address, Agent agent)
    : client_(pooling::PoolClient::connect(address, std::move(agent))) {}

Pool::Pool(std::string_view address, AgentOptions options)
    : Pool(address, Agent(without_listener(std::move(options)))) {}

const Agent& Pool::agent() const { return client_->agent(); }

Peer Pool::peer() const {
  if (!client_->address().home().empty()) return client_->peers().connect({});
  const std::vector<pooling::NodeRecord> nodes = client_->directory().nodes();
  if (nodes.empty())
    throw NotFoundError("no node has joined the pool at ", client_->address().str());
  for (const pooling::NodeRecord& node : nodes) {
    if (std::optional<Peer> peer = client_->peers().find(node.address)) return std::move(*peer);
  }
  return client_->peers().connect(nodes.front().address);
}

std::vector<VersionInfo> Pool::list() const { return client_->directory().list(); }

std::vector<VersionStatus> Pool::status(const std::string& name) const {
  return client_->directory().status(name);
}

std::vector<NodeInfo> Pool::nodes() const {
  std::vector<NodeInfo> nodes;
  for (const auto& [node, load] : client_->query_capacities()) {
    const auto& [memory, disk, incoming, sharing_memory] = load;
    nodes.push_back({client_->peers().resolve(node.address), memory.capacity,
                     memory.used - memory.reclaimable, memory.reclaimable, disk.capacity, disk.used,
                     incoming, node.leaving});
  }
  return nodes;
}

std::vector<VersionInfo> Pool::remove(const std::string& name,
                                      std::optional<uint64_t> version) const {
  client_->check_may("remove a version");
  return client_->directory().remove(name, pooling::version_number(version));
}

void Pool::close() const { client_->close(); }

}  // namespace towline
