#include <towline/common/log.hpp>
#include <towline/common/random.hpp>
#include <towline/engine/pool/node/node_context.hpp>
#include <towline/transport/reader_token.hpp>

namespace towline::pooling {
namespace {

std::shared_ptr<KeyTable> open_table(const DataFolder* folder) {
  if (folder == nullptr) return std::make_shared<KeyTable>();
  auto database = std::make_unique<KeyDatabase>(folder->directory_file());
  const bool gone_back = database->has_gone_back();
  auto table = std::make_shared<KeyTable>(std::move(database));
  if (gone_back && table->is_restored()) {
    warn(
        text("the pool's directory in ", quote(folder->directory_file().native()),
             " has lost its last changes, so the nodes will announce the versions that they hold"));
    table->write({}, {{keys::kEpoch}});
  }
  return table;
}

}  // namespace

NodeContext::NodeContext(AgentOptions options, uint64_t capacity, std::unique_ptr<DataFolder> data,
                         const std::optional<PoolAddress>& joined)
    : folder(std::move(data)),
      agent(std::move(options)),
      self{random_value<NodeId>(), joined ? agent.address() : "", this_machine(), capacity,
           folder ? folder->quota().room().capacity : 0},
      period(Directory::period(agent.options())),
      reply_timeout(agent.options().peer_timeout / 2),
      table(joined ? nullptr : open_table(folder.get())),
      peers(agent, joined ? joined->home() : agent.address()),
      directory(joined ? joined->open(peers) : table, agent.options()),
      listings(directory, self.id),
      fetcher(peers, directory),
      memory(Quota::Medium::kMemory, capacity),
      members_(std::make_shared<const std::vector<NodeRecord>>()) {
  if (is_reader_token(agent.options().token)) refuse_reader("run a node");
  if (joined) joined->check_reachable(agent);
}

std::shared_ptr<const std::vector<NodeRecord>> NodeContext::members() const {
  const std::scoped_lock lock(mutex_);
  return members_;
}

void NodeContext::set_members(std::vector<NodeRecord> nodes) {
  const std::scoped_lock lock(mutex_);
  if (nodes != *members_)
    members_ = std::make_shared<const std::vector<NodeRecord>>(std::move(nodes));
}

std::set<std::string> NodeContext::staying_addresses(const VersionRecord& record) const {
  const std::set<std::string> holders = record.addresses();
  const auto nodes = members();
  std::set<std::string> staying;
  for (const NodeRecord& node : *nodes) {
    if (!node.leaving && holders.contains(node.address)) staying.insert(node.address);
  }
  return staying;
}

std::vector<ShareStatus> NodeContext::held_shares(ContentId content) const {
  const std::optional<HeldVersion> version = shares.find(content);
  // `leaving` is read after the table, so that a drain which begins now finds every share that this
  // call reports as dependable.
  const bool staying = !leaving;
  std::vector<ShareStatus> held;
  if (!version) return held;
  for (const auto& [arc, copy] : version->copies) {
    const bool sound = version->record->info.durable ? copy.is_on_disk() : !copy.is_damaged();
    if (copy.sealed) held.push_back({arc, staying && sound && !copy.retiring, copy.is_on_disk()});
  }
  return held;
}

void NodeContext::check_open() const {
  if (leaving) throw ConnectionError("the node is leaving the pool (publish again)");
}

DataFolder& NodeContext::data_folder() const {
  if (!folder) throw ResourceError("the node has no data folder (give it a --data-dir)");
  return *folder;
}

}  // namespace towline::pooling
