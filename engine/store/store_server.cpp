#include <unordered_map>
#include <utility>

#include <towline/common/random.hpp>
#include <towline/engine/store/protocol.hpp>
#include <towline/engine/store/store_server.hpp>
#include <towline/storage/layout/packing.hpp>
#include <towline/transport/rpc/typed_service.hpp>

namespace towline::pooling {
namespace {

struct StoredValue {
  std::string description;
  std::shared_ptr<const SlabBlock> block;
};

/// The values of one hold, with their keys. A look-up leaves the keys empty.
using HeldValues = std::vector<std::pair<std::string, StoredValue>>;

struct GrantedSlab final : Slab {
  const uint64_t id = random_value<uint64_t>();
  Quota::ChargePtr charge;
  std::mutex mutex;
  /// Maps the id of each `StoreService` that has used this slab to its grant.
  std::map<uint64_t, Grant> grants;
};

}  // namespace

/// One store's values on this node.
struct StoreServer::StoreShard {
  explicit StoreShard(SlabAllocator::MakeSlab make_slab) : allocator(std::move(make_slab)) {}

  SlabAllocator allocator;
  /// Guards `values`.
  std::mutex mutex;
  std::unordered_map<std::string, StoredValue> values;
};

/// Answers one client's requests, and owns its holds.
class StoreServer::StoreService final : public rpc::TypedService<StoreService, StoreApi> {
 public:
  explicit StoreService(StoreServer& server) : server_(server) {}
  StoreService(const StoreService&) = delete;
  StoreService& operator=(const StoreService&) = delete;

  /// Revokes the grants before the holds end, so that no late write lands in a reused block.
  ~StoreService() override { revoke_grants(); }

  void handle(const OpenStore& request) { open(request.store); }

  ReserveValues::Reply handle(ReserveValues request) {
    StoreShard& shard = open(request.store);
    HeldValues reserved;
    for (auto& [key, description, size] : request.values) {
      if (size > INT64_MAX) throw FormatError("a value cannot have ", size, " bytes");
      reserved.emplace_back(key, StoredValue{std::move(description), allocate(shard, size)});
    }
    ReserveValues::Reply reply{++last_hold_, {}};
    for (const auto& [key, value] : reserved) reply.items.push_back(locate(*value.block));
    holds_.emplace(reply.hold, std::move(reserved));
    return reply;
  }

  /// The reply's descriptions point into the hold.
  LookUpValues::Reply handle(const LookUpValues& request) {
    StoreShard& shard = open(request.store);
    HeldValues found;
    std::unique_lock lock(shard.mutex);
    for (const std::string_view key : request.keys) {
      const auto value = shard.values.find(std::string(key));
      if (value == shard.values.end())
        throw NotFoundError("the store has no value for ", quote(key));
      found.emplace_back(std::string(), value->second);
    }
    lock.unlock();
    LookUpValues::Reply reply{++last_hold_, {}};
    for (const auto& [key, value] : found) {
      reply.items.push_back({value.description, locate(*value.block)});
    }
    holds_.emplace(reply.hold, std::move(found));
    return reply;
  }

  void handle(const EraseValues& request) {
    StoreShard& shard = open(request.store);
    const std::scoped_lock lock(shard.mutex);
    for (const std::string_view key : request.keys) shard.values.erase(std::string(key));
  }

  template <HoldOutcome kOutcome>
  void handle(const EndHold<kOutcome>& request) {
    StoreShard& shard = open(request.store);
    auto ended = holds_.extract(request.hold);
    if (!ended) throw NotFoundError("the node has no such hold");
    if constexpr (kOutcome == HoldOutcome::kCommit) {
      // The old values take the new ones' place in the hold, and so are freed outside the lock.
      const std::scoped_lock lock(shard.mutex);
      for (auto& [key, value] : ended.mapped()) std::swap(shard.values[key], value);
    } else if constexpr (kOutcome == HoldOutcome::kAbandon) {
      abandoned_.push_back(std::move(ended.mapped()));
    }
    // Revoking the grants would fail this peer's other calls, so that waits until it has no hold.
    if (abandoned_.empty() || !holds_.empty()) return;
    revoke_grants();
    abandoned_.clear();
  }

 private:
  StoreShard& open(std::string_view store) {
    const std::string name(store);
    std::shared_ptr<StoreShard>& shard = shards_[name];
    if (!shard) shard = server_.open(name);
    return *shard;
  }

  std::shared_ptr<const SlabBlock> allocate(StoreShard& shard, uint64_t size) {
    try {
      return shard.allocator.allocate(size);
    } catch (const ResourceError&) {
      server_.trim();
      return shard.allocator.allocate(size);
    }
  }

  void revoke_grants() {
    for (const auto& [id, weak] : std::exchange(granted_, {})) {
      const std::shared_ptr<GrantedSlab> slab = weak.lock();
      if (!slab) continue;
      std::unique_lock lock(slab->mutex);
      const auto revoked = slab->grants.extract(id_);
      lock.unlock();
    }
  }

  /// Returns where the client finds `block`, and grants it the block's slab if that is new to it.
  ValueLocation locate(const SlabBlock& block) {
    const auto slab = std::static_pointer_cast<GrantedSlab>(block.slab);
    const ValueLocation location{slab->id ^ id_, block.region.start};
    if (granted_.contains(slab->id)) return location;
    Grant made = server_.agent_.expose(slab_grant_name(location.grant),
                                       TensorSet::of_bytes(slab->memory), true);
    std::erase_if(granted_, [](const auto& each) { return each.second.expired(); });
    granted_.emplace(slab->id, slab);
    const std::scoped_lock lock(slab->mutex);
    slab->grants.emplace(id_, std::move(made));
    return location;
  }

  StoreServer& server_;
  const uint64_t id_ = random_value<uint64_t>();
  std::map<std::string, std::shared_ptr<StoreShard>> shards_;
  std::map<uint64_t, std::weak_ptr<GrantedSlab>> granted_;
  uint64_t last_hold_ = 0;
  std::map<uint64_t, HeldValues> holds_;
  std::vector<HeldValues> abandoned_;
};

std::unique_ptr<Service> StoreServer::make_service() {
  return std::make_unique<StoreService>(*this);
}

std::vector<std::shared_ptr<StoreServer::StoreShard>> StoreServer::shards() {
  std::vector<std::shared_ptr<StoreShard>> live;
  const std::scoped_lock lock(mutex_);
  for (const auto& [name, weak] : shards_) {
    if (auto shard = weak.lock()) live.push_back(std::move(shard));
  }
  return live;
}

uint64_t StoreServer::idle() {
  uint64_t bytes = 0;
  for (const auto& shard : shards()) bytes += shard->allocator.idle();
  return bytes;
}

void StoreServer::trim() {
  for (const auto& shard : shards()) shard->allocator.trim();
}

std::shared_ptr<StoreServer::StoreShard> StoreServer::open(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(shards_, [](const auto& each) { return each.second.expired(); });
  std::shared_ptr<StoreShard> shard = shards_[name].lock();
  if (!shard) {
    shards_[name] = shard = std::make_shared<StoreShard>(
        [this, name](uint64_t least) { return make_slab(name, least); });
  }
  return shard;
}

std::shared_ptr<Slab> StoreServer::make_slab(const std::string& name, uint64_t least) {
  // Each slab takes a file descriptor, so slabs get larger as the node's use of memory grows.
  const QuotaUsage usage = memory_.room();
  const uint64_t usual = std::max(64 * kMiB, usage.used / 8);
  const uint64_t spare = usage.free() >= least ? usage.free() : usage.available();
  const uint64_t size = std::max(least, align_down(std::min(usual, spare), kAlignment));
  auto slab = std::make_shared<GrantedSlab>();
  slab->charge = take_(name, size);
  slab->memory = Memory(Allocation::create(size, Sharing::kShared));
  return slab;
}

}  // namespace towline::pooling
