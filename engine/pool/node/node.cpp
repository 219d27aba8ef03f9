#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <shared_mutex>

#include <towline/common/random.hpp>
#include <towline/engine/pool/directory/pool_address.hpp>
#include <towline/engine/pool/directory/remote_table.hpp>
#include <towline/engine/pool/node.hpp>
#include <towline/engine/pool/node/sweeper.hpp>
#include <towline/engine/pool/protocol/requests.hpp>
#include <towline/engine/pool/protocol/version_layout.hpp>
#include <towline/engine/store/depot.hpp>
#include <towline/engine/store/protocol.hpp>

namespace towline {
namespace {

using pooling::ContentId;
using pooling::Record;
using pooling::Verb;

uint64_t default_capacity() {
  uint64_t memory = ::sysconf(_SC_PHYS_PAGES) * page_size();
  if (uint64_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit) {
    memory = std::min(memory, limit);
  }
  return memory / 5 * 4;
}

uint64_t available(const pooling::Shelf& shelf, pooling::Depot& depot) {
  return std::min(shelf.free() + depot.idle(), shelf.capacity());
}

std::optional<pooling::PoolAddress> pool_to_join(std::string_view join) {
  return join.empty() ? std::nullopt : std::optional(pooling::PoolAddress(join));
}

/// A version that is whole in this process.
struct LoadedVersion {
  std::string name;
  TensorSet entries;
  /// How many of the first entries are tensors.
  uint64_t tensors;
};

std::vector<LoadedVersion> load_versions(
    const std::vector<std::pair<std::string, Checkpoint>>& checkpoints, uint64_t capacity,
    Progress* progress) {
  std::vector<pooling::CheckpointImage> images;
  uint64_t free = capacity;
  for (const auto& [name, checkpoint] : checkpoints) {
    const uint64_t size = images.emplace_back(checkpoint).layout().nbytes();
    if (size > free) {
      throw ResourceError("the pool is full: ", quote(name), " needs ", format_bytes(size),
                          " of this node, and ", format_bytes(free), " of ", format_bytes(capacity),
                          " are free (raise its capacity, or push to a pool of several nodes)");
    }
    free -= size;
  }
  std::vector<LoadedVersion> loaded;
  for (const pooling::CheckpointImage& image : images) {
    TensorSet entries = TensorSet::allocate(Layout(image.layout().entries()), Sharing::kShared);
    image.read({0, image.layout().nbytes()}, entries.memory(), progress);
    loaded.push_back({checkpoints[loaded.size()].first, std::move(entries), image.tensors()});
  }
  return loaded;
}

/// Whether a node takes new versions. Any thread may use it.
class Admission {
 public:
  /// False if it was closed already.
  bool close() { return !closed_.exchange(true); }
  bool is_closed() const { return closed_; }
  void check() const {
    if (closed_) throw ConnectionError("the node is leaving the pool (publish again)");
  }

  /// Held for as long as a draft that has been admitted may be off the shelf.
  std::shared_lock<std::shared_mutex> handle_draft() { return std::shared_lock(drafts_); }
  std::unique_lock<std::shared_mutex> try_keep_drafts_still() {
    return {drafts_, std::try_to_lock};
  }

 private:
  std::atomic<bool> closed_ = false;
  std::shared_mutex drafts_;
};

class NodeService final : public Service {
 public:
  NodeService(pooling::NodeId id, pooling::Shelf& shelf, pooling::Depot& depot,
              pooling::Sweeper& sweeper, pooling::Fetcher& fetcher, Admission& admission)
      : id_(id),
        shelf_(shelf),
        depot_(depot),
        sweeper_(sweeper),
        fetcher_(fetcher),
        admission_(admission) {}

  std::optional<Event> defer(std::string_view request) override {
    Decoder in = pooling::past_version(request);
    const auto verb = in.get<Verb>();
    if (verb == Verb::kSweep) return sweeper_.sweep();
    if (verb == Verb::kGather) return gather(in).filled;
    return std::nullopt;
  }

  std::string answer(std::string_view request) override {
    Decoder in = pooling::past_version(request);
    switch (in.get<Verb>()) {
      case Verb::kSweep:
        return Encoder().put(shelf_.capacity()).put(available(shelf_, depot_)).take();
      case Verb::kReserve:
        reserve(in);
        return {};
      case Verb::kSeal: {
        const auto handling = admission_.handle_draft();
        shelf_.seal(in.get<ContentId>());
        return {};
      }
      case Verb::kLayout:
        return shelf_.layout(in.get<ContentId>());
      case Verb::kGather: {
        pooling::Shelf::Whole whole = gather(in);
        if (!whole.filled.done()) throw NotFoundError("it was freed as it was gathered");
        whole.filled.outcome().check();
        return std::move(whole.grant);
      }
    }
    throw FormatError("the node does not know this request");
  }

 private:
  pooling::Shelf::Whole gather(Decoder& in) {
    const Record record = Record::parse(in.get_string());
    if (record.info.nbytes > shelf_.free()) depot_.trim();
    return shelf_.gather(record, fetcher_);
  }

  void reserve(Decoder& in) {
    const auto handling = admission_.handle_draft();
    admission_.check();
    const pooling::Spread spread(Record::parse(in.get_string()));
    const auto& holders = spread.record().holders;
    const auto self = std::ranges::find(holders, id_, &Record::Holder::id);
    if (self == holders.end()) throw ConnectionError("the node has just restarted (publish again)");
    const uint64_t size = spread.share_size(self - holders.begin());
    if (size > shelf_.free()) depot_.trim();
    shelf_.reserve(spread.record(), std::string(in.get_string()), size);
  }

  const pooling::NodeId id_;
  pooling::Shelf& shelf_;
  pooling::Depot& depot_;
  pooling::Sweeper& sweeper_;
  pooling::Fetcher& fetcher_;
  Admission& admission_;
};

}  // namespace

class PoolNode::State {
 public:
  State(AgentOptions options, uint64_t capacity, const std::optional<pooling::PoolAddress>& joined)
      : agent_(std::move(options)),
        self_{random_value<pooling::NodeId>(), joined ? agent_.address() : "",
              pooling::this_machine()},
        table_(joined ? nullptr : std::make_shared<pooling::KeyTable>()),
        roster_(agent_, joined ? joined->home() : agent_.address()),
        directory_(joined ? joined->open(roster_) : table_, agent_.options()),
        fetcher_(roster_),
        shelf_(agent_, capacity),
        depot_(agent_, shelf_),
        sweeper_(shelf_, directory_, agent_.options()) {
    if (joined) joined->check_reachable(agent_);
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() {
    sweeper_.stop();
    directory_.close();
    fetcher_.close();
    if (table_) table_->close();
    agent_.close();  // It ends the services, which use the members.
  }

  const Agent& agent() const { return agent_; }

  void serve(std::string_view joined, const std::vector<LoadedVersion>& versions) {
    agent_.serve(std::string(pooling::kNodeService), [this] {
      return std::make_unique<NodeService>(self_.id, shelf_, depot_, sweeper_, fetcher_,
                                           admission_);
    });
    agent_.serve(std::string(pooling::kStoreService), [this] { return depot_.make_service(); });
    membership_ = directory_.register_node(self_);
    sweeper_.sweep().wait();
    std::map<std::string, uint64_t> counts;
    for (const LoadedVersion& version : versions)
      adopt(version, table_ ? ++counts[version.name] : 0);
    agent_.serve(std::string(pooling::kTableService), [this, pool = std::string(joined)] {
      if (!table_)
        throw InvalidArgumentError("it is a node of the pool at ", pool, " (use that address)");
      return make_table_service(*table_);
    });
  }

  /// With a `number` it is announced and not committed, so that if this is a restart, the other
  /// nodes can still bring back the later versions.
  VersionInfo adopt(const LoadedVersion& version, uint64_t number = 0) {
    admission_.check();
    std::string layout = version.entries.layout().serialize();
    Record record = Record::draft(version.name, version.entries.layout(), layout, 1);
    record.info.tensors = version.tensors;
    record.holders = {{self_.id, self_.address, record.extents()}};
    record.info.version = number;
    directory_.flush();
    sweeper_.sweep().wait();
    const auto pin = directory_.pin_draft(record.content);
    shelf_.adopt(record, std::move(layout), version.entries.memory());
    if (number == 0 || !directory_.announce(record))
      record.info.version = directory_.commit(record, *pin);
    sweeper_.sweep().wait();
    return record.info;
  }

  NodeReport report() {
    return {shelf_.capacity(), shelf_.capacity() - available(shelf_, depot_),
            shelf_.bytes_by_name(), agent_.stats()};
  }

  Status health() {
    if (admission_.is_closed()) return {Code::kCancelled, "the node is draining"};
    return sweeper_.contact().within("cannot reach the pool's directory");
  }

  bool drain(Duration timeout) {
    const auto deadline = Clock::now() + timeout;
    if (admission_.close()) membership_ = nullptr;
    while (is_needed()) {
      if (Clock::now() >= deadline) return false;
      pause_interruptibly(std::chrono::milliseconds(100));
    }
    return true;
  }

 private:
  bool is_needed() try {
    // Not CancelledError, which the handler below passes on.
    const InterruptScope briefly([deadline = Clock::now() + std::chrono::seconds(1)] {
      if (Clock::now() >= deadline) throw TimeoutError("the directory did not answer in time");
    });
    const std::set<ContentId> pinned = directory_.pinned();
    // The pins themselves, and every draft's commit, need the node that embeds the directory.
    if (depot_.is_used() || (table_ && !pinned.empty())) return true;
    const auto still = admission_.try_keep_drafts_still();
    return !still || std::ranges::any_of(shelf_.records(), [&](const Record& record) {
      return pinned.contains(record.content);
    });
  } catch (const Error& error) {
    if (error.code() == Code::kCancelled) throw;
    // A version that was pinned can be read without the directory, so any peer may be a reader.
    const AgentStats stats = agent_.stats();
    return stats.peers_accepted > stats.peers_gone;
  }

  Admission admission_;
  const Agent agent_;
  const pooling::NodeRecord self_;
  /// Null unless the directory is embedded here.
  const std::shared_ptr<pooling::KeyTable> table_;
  pooling::Roster roster_;
  pooling::Directory directory_;
  pooling::Directory::ClaimPtr membership_;
  pooling::Fetcher fetcher_;
  pooling::Shelf shelf_;
  pooling::Depot depot_;
  pooling::Sweeper sweeper_;
};

PoolNode::PoolNode(AgentOptions options, std::optional<uint64_t> capacity, std::string_view join,
                   const Checkpoints& checkpoints)
    : state_(make_process_bound<State>(std::move(options), capacity.value_or(default_capacity()),
                                       pool_to_join(join))) {
  std::vector<LoadedVersion> versions;
  for (const auto& [name, tensors] : checkpoints) {
    versions.push_back({name, tensors, tensors.layout().entries().size()});
  }
  state_->serve(join, versions);
}

PoolNode::PoolNode(AgentOptions options, std::optional<uint64_t> capacity, std::string_view join,
                   const std::vector<std::pair<std::string, Checkpoint>>& checkpoints,
                   Progress* progress) {
  const uint64_t most = capacity.value_or(default_capacity());
  const std::optional<pooling::PoolAddress> joined = pool_to_join(join);
  // Loading comes before listening, so that no client finds the node without its names.
  const std::vector<LoadedVersion> versions = load_versions(checkpoints, most, progress);
  state_ = make_process_bound<State>(std::move(options), most, joined);
  state_->serve(join, versions);
}

const std::string& PoolNode::address() const { return state_->agent().address(); }
AgentStats PoolNode::stats() const { return state_->agent().stats(); }

NodeReport PoolNode::report() const { return state_->report(); }
Status PoolNode::health() const { return state_->health(); }
bool PoolNode::drain(Duration timeout) { return state_->drain(timeout); }

VersionInfo PoolNode::adopt(std::string name, const TensorSet& tensors) {
  return state_->adopt({std::move(name), tensors, tensors.layout().entries().size()});
}

}  // namespace towline
