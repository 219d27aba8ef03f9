#include <unistd.h>

#include <algorithm>

#include <towline/common/log.hpp>
#include <towline/common/system.hpp>
#include <towline/engine/pool/directory/remote_table.hpp>
#include <towline/engine/pool/node.hpp>
#include <towline/engine/pool/node/node_server.hpp>
#include <towline/engine/pool/node/repairer.hpp>
#include <towline/engine/pool/node/served_checkpoint.hpp>
#include <towline/engine/pool/node/share_maintainer.hpp>
#include <towline/engine/store/protocol.hpp>
#include <towline/transport/io/address.hpp>

namespace towline {
namespace {

using pooling::AdoptedVersion;
using pooling::HeldCopy;
using pooling::HeldVersion;
using pooling::VersionRecord;

uint64_t default_capacity() { return memory_limit() / 5 * 4; }

std::optional<pooling::PoolAddress> pool_to_join(std::string_view join) {
  return join.empty() ? std::nullopt : std::optional(pooling::PoolAddress(join));
}

/// Restores the shares in the data folder, and joins the pool. Returns true if an earlier run left
/// shares or a directory.
bool restore_and_register(pooling::NodeContext& node) {
  uint64_t restored = 0;
  bool any = false;
  if (node.folder) {
    node.folder->open_shares(
        [&](pooling::ShareFileHeader header, std::shared_ptr<pooling::ShareFile> file) {
          restored += share_size(header.record, header.arc);
          any = true;
          node.shares.add(HeldVersion::of(std::move(header.record), std::move(header.layout)),
                          header.arc, {.file = std::move(file)}, nullptr);
        });
  }
  if (any)
    inform(text("found ", format_bytes(restored), " of versions in ",
                quote(node.folder->path().native())));
  if (any && node.table && !node.table->is_restored()) {
    warn(
        "beginning a new pool with those versions (if this node belongs to another, restart it "
        "with --join)");
  }
  node.directory.register_node(node.self);
  node.set_members(node.directory.nodes());
  return any || (node.table && node.table->is_restored());
}

/// Returns when the node may first reserve a draft. A directory that begins empty on a fixed port
/// may have had nodes before. They get a moment to announce their versions, so that the first
/// publish does not take a number that is in use.
Clock::time_point opening_time(const pooling::NodeContext& node) {
  const bool may_have_lost_keys = node.table && !node.table->is_restored() &&
                                  Address::parse(node.agent.options().listen, 0).port != 0;
  return Clock::now() + (may_have_lost_keys ? node.period * 3 / 10 : Duration::zero());
}

}  // namespace

/// Owns the parts of a node, and starts and stops them in order.
class PoolNode::NodeState {
 public:
  NodeState(AgentOptions options, uint64_t capacity, std::unique_ptr<pooling::DataFolder> folder,
            const std::optional<pooling::PoolAddress>& joined)
      : node_(std::move(options), capacity, std::move(folder), joined),
        evictor_(node_),
        stores_(node_.agent, node_.memory,
                [this](const std::string& name, uint64_t size) {
                  return evictor_.take(node_.memory, name, size);
                }),
        reconciler_(node_, restore_and_register(node_)),
        drainer_(node_, evictor_, reconciler_, [this] { return stores_.is_used(); }),
        server_(node_, stores_, evictor_, reconciler_, drainer_, opening_time(node_)) {}
  NodeState(const NodeState&) = delete;
  NodeState& operator=(const NodeState&) = delete;

  ~NodeState() {
    repairer_.reset();
    maintainer_.reset();
    server_.stop();
    reconciler_.stop();
    node_.directory.close();
    node_.fetcher.close();
    if (node_.table) node_.table->close();
    node_.agent.close();  // This ends the services, which use the other members.
  }

  const Agent& agent() const { return node_.agent; }
  pooling::Drainer& drainer() { return drainer_; }

  void serve(const std::string& joined, const std::vector<AdoptedVersion>& versions) {
    serve_all(pooling::kNodeApi.name(),
              [this](bool for_reader) { return server_.make_service(for_reader); });
    node_.agent.serve(std::string(pooling::kStoreService),
                      [this] { return stores_.make_service(); });
    reconciler_.sweep().wait();
    std::map<std::string, uint64_t> counts;
    for (const AdoptedVersion& version : versions) adopt(version, ++counts[version.name]);
    serve_all(pooling::kTableService, [this, joined](bool for_reader) {
      if (!node_.table)
        throw InvalidArgumentError("it is a node of the pool at ", joined, " (use that address)");
      return make_table_service(*node_.table, for_reader);
    });
    maintainer_.emplace(node_, evictor_);
    repairer_.emplace(node_, reconciler_);
  }

  /// Publishes a version from the node's own memory. For a version that the node was started with,
  /// `ordinal` is its position among those of its name, from 1. It is 0 for any other.
  VersionInfo adopt(const AdoptedVersion& version, uint64_t ordinal = 0) {
    node_.check_open();
    std::string layout = version.entries.layout().serialize();
    VersionRecord record = VersionRecord::draft(version.name, version.entries.layout(), layout, 1);
    record.info.tensors = version.tensors;
    record.content = version.content.value_or(record.content);
    record.adopted = true;
    record.shares = {
        {node_.self.id, node_.self.address, record.whole(), version.content.has_value()}};
    node_.directory.flush();
    reconciler_.sweep().wait();
    auto pin = node_.directory.pin_draft(record.content);
    // The data folder has a copy if the checkpoint's files had changed by the last stop.
    node_.shares.drop(record.content);
    auto resident = std::make_unique<pooling::ResidentMemory>(
        server_.take_memory(version.name, record.info.nbytes), version.entries.memory());
    resident->expose(node_.agent, record.grant(record.whole()));
    node_.shares.add(HeldVersion::of(record, std::move(layout)), record.whole(),
                     {.can_reread = version.can_reread}, std::move(resident));
    record.info.version =
        ordinal == 0 ? node_.directory.commit(record, *pin) : offer(record, *pin, ordinal);
    pin = nullptr;
    node_.directory.flush();
    reconciler_.sweep().wait();
    return record.info;
  }

  NodeReport report() {
    const auto [memory, disk, incoming, sharing_memory] = server_.load();
    const auto lacks_replicas = [members = node_.members()](const HeldVersion& version) {
      const VersionRecord& record = *version.record;
      return version.short_since &&
             fewest_copies(live_part(record, *members), record.whole()) < record.info.replicas;
    };
    const auto has_damage = [](const VersionRecord& /*record*/, const HeldCopy& copy) {
      return copy.file && copy.file->is_damaged();
    };
    return {.capacity = memory.capacity,
            .used = memory.used - memory.reclaimable,
            .used_by_name = node_.shares.bytes_by_name(),
            .stats = node_.agent.stats(),
            .reclaimable = memory.reclaimable,
            .disk_capacity = disk.capacity,
            .disk_used = disk.used,
            .repairing = incoming,
            .draining = node_.leaving,
            .short_versions = node_.shares.select(lacks_replicas).size(),
            .damaged_versions = node_.shares.select_copies(has_damage).size(),
            .copied = node_.copied,
            .served_from_disk = node_.served_from_disk,
            .mended_extents = node_.mended_extents};
  }

  Status health() {
    if (node_.leaving) return {Code::kCancelled, "the node is draining"};
    return reconciler_.contact().within("cannot reach the pool's directory");
  }

 private:
  void serve_all(std::string_view name,
                 const std::function<std::unique_ptr<Service>(bool for_reader)>& make) {
    node_.agent.serve(std::string(name), [make] { return make(false); });
    node_.agent.serve_readers(std::string(name), [make] { return make(true); });
  }

  uint64_t offer(const VersionRecord& record, const pooling::Directory::LeasedKey& pin,
                 uint64_t ordinal) {
    // In a directory that may have lost its keys, the checkpoint takes the number that it had
    // before, or else a low one, so that the other nodes can still bring back the later versions.
    uint64_t number = node_.folder ? node_.folder->served_number(record.content) : 0;
    if (number == 0 && node_.table && !node_.table->is_restored()) number = ordinal;
    number = node_.listings.offer(record, pin, ordinal, number);
    if (number == 0) {
      node_.shares.drop(record.content);
      warn(text("not serving ", quote(record.info.name),
                ": these files were published before, and that version ",
                "has been removed (push them to publish them again)"));
    } else if (node_.folder) {
      const Status noted = attempt([&] { node_.folder->note_served(record.content, number); });
      if (!noted.ok()) warn(noted.message());
    }
    return number;
  }

  pooling::NodeContext node_;
  pooling::Evictor evictor_;
  pooling::StoreServer stores_;
  pooling::ShareReconciler reconciler_;
  pooling::Drainer drainer_;
  pooling::NodeServer server_;
  // These two start once the checkpoints have their memory.
  std::optional<pooling::ShareMaintainer> maintainer_;
  std::optional<pooling::Repairer> repairer_;
};

PoolNode::PoolNode(const NodeOptions& node, AgentOptions agent,
                   const std::vector<std::pair<std::string, Checkpoint>>& checkpoints,
                   Progress* progress) {
  const uint64_t capacity = node.capacity.value_or(default_capacity());
  const std::optional<pooling::PoolAddress> joined = pool_to_join(node.join);
  const std::filesystem::path path =
      node.data_dir ? *node.data_dir : pooling::DataFolder::default_path(agent.listen);
  auto folder = path.empty()
                    ? nullptr
                    : std::make_unique<pooling::DataFolder>(path, node.disk_capacity, capacity);
  // Loading comes before listening, so that no client finds the node without its names.
  const std::vector<AdoptedVersion> versions =
      pooling::load_checkpoints(checkpoints, capacity, progress);
  state_ = make_process_bound<NodeState>(std::move(agent), capacity, std::move(folder), joined);
  state_->serve(joined ? joined->str() : "", versions);
}

PoolNode::PoolNode(AgentOptions options, std::optional<uint64_t> capacity, std::string_view join,
                   const Checkpoints& checkpoints) {
  const std::optional<pooling::PoolAddress> joined = pool_to_join(join);
  state_ = make_process_bound<NodeState>(std::move(options), capacity.value_or(default_capacity()),
                                         nullptr, joined);
  std::vector<AdoptedVersion> versions;
  for (const auto& [name, tensors] : checkpoints) {
    versions.push_back({name, tensors, tensors.layout().entries().size()});
  }
  state_->serve(joined ? joined->str() : "", versions);
}

const std::string& PoolNode::address() const { return state_->agent().address(); }
AgentStats PoolNode::stats() const { return state_->agent().stats(); }

NodeReport PoolNode::report() const { return state_->report(); }
Status PoolNode::health() const { return state_->health(); }
bool PoolNode::drain(Duration timeout) { return state_->drainer().drain(timeout); }
std::vector<VersionInfo> PoolNode::at_stake() const { return state_->drainer().at_stake(); }

VersionInfo PoolNode::adopt(std::string name, const TensorSet& tensors) {
  return state_->adopt({std::move(name), tensors, tensors.layout().entries().size()});
}

}  // namespace towline
