#include <unordered_map>
#include <utility>

#include <towline/common/codec.hpp>
#include <towline/common/random.hpp>
#include <towline/engine/store/heap.hpp>
#include <towline/engine/store/protocol.hpp>
#include <towline/engine/store/store_server.hpp>
#include <towline/storage/layout/packing.hpp>

namespace towline::pooling {
namespace {

struct Stored {
  /// The node does not read it.
  std::string description;
  std::shared_ptr<const Heap::Block> block;
};

using Keyed = std::vector<std::pair<std::string, Stored>>;

}  // namespace

struct StoreServer::Slab final : Heap::Slab {
  const uint64_t id = random_value<uint64_t>();
  Quota::ChargePtr room;
  std::mutex mutex;
  /// By clerk.
  std::map<uint64_t, Grant> grants;
};

/// One store's values on this node.
class StoreServer::Room {
 public:
  explicit Room(Heap::Grow grow) : heap_(std::move(grow)) {}

  Heap& heap() { return heap_; }

  void put(Keyed values) {
    const std::scoped_lock lock(mutex_);
    for (auto& [key, value] : values) std::swap(values_[key], value);
  }

  Keyed find(Decoder& keys) {
    Keyed found;
    const std::scoped_lock lock(mutex_);
    while (!keys.empty()) {
      const std::string key(keys.get_string());
      const auto value = values_.find(key);
      if (value == values_.end()) throw NotFoundError("the store has no value for ", quote(key));
      found.emplace_back(std::string(), value->second);
    }
    return found;
  }

  void erase(Decoder& keys) {
    const std::scoped_lock lock(mutex_);
    while (!keys.empty()) values_.erase(std::string(keys.get_string()));
  }

 private:
  Heap heap_;
  std::mutex mutex_;
  std::unordered_map<std::string, Stored> values_;
};

class StoreServer::StoreService final : public Service {
 public:
  explicit StoreService(StoreServer& depot) : depot_(depot) {}
  StoreService(const StoreService&) = delete;
  StoreService& operator=(const StoreService&) = delete;

  /// Before the holds end, so that no late write lands in a block that is reused.
  ~StoreService() override { revoke_grants(); }

  std::string answer(std::string_view request) override {
    Decoder in = past_version(request);
    const auto verb = in.get<StoreVerb>();
    const std::string name(in.get_string());
    std::shared_ptr<Room>& room = rooms_[name];
    if (!room) room = depot_.open(name);
    switch (verb) {
      case StoreVerb::kOpen:
        return {};
      case StoreVerb::kReserve:
        return hold(reserve(*room, in), false);
      case StoreVerb::kLookUp:
        return hold(room->find(in), true);
      case StoreVerb::kCommit:
        room->put(take_hold(in));
        free_abandoned();
        return {};
      case StoreVerb::kRelease:
        take_hold(in);
        free_abandoned();
        return {};
      case StoreVerb::kAbandon:
        abandoned_.push_back(take_hold(in));
        free_abandoned();
        return {};
      case StoreVerb::kErase:
        room->erase(in);
        return {};
    }
    throw FormatError("the node does not know this request");
  }

 private:
  Keyed reserve(Room& room, Decoder& in) {
    Keyed drafts;
    while (!in.empty()) {
      std::string key(in.get_string());
      std::string description(in.get_string());
      const auto size = in.get<uint64_t>();
      if (size > INT64_MAX) throw FormatError("a value cannot have ", size, " bytes");
      drafts.emplace_back(std::move(key), Stored{std::move(description), take_block(room, size)});
    }
    return drafts;
  }

  std::shared_ptr<const Heap::Block> take_block(Room& room, uint64_t size) {
    try {
      return room.heap().take(size);
    } catch (const ResourceError&) {
      depot_.trim();
      return room.heap().take(size);
    }
  }

  std::string hold(Keyed values, bool described) {
    Encoder out;
    out.put(++last_hold_);
    for (const auto& [key, value] : values) {
      if (described) out.put_string(value.description);
      out.put(Place{grant_on(value.block->slab), value.block->region.start});
    }
    holds_.emplace(last_hold_, std::move(values));
    return out.take();
  }

  Keyed take_hold(Decoder& in) {
    auto ended = holds_.extract(in.get<uint64_t>());
    if (!ended) throw NotFoundError("the node has no such hold");
    return std::move(ended.mapped());
  }

  /// Once that would fail no other call of this peer's.
  void free_abandoned() {
    if (abandoned_.empty() || !holds_.empty()) return;
    revoke_grants();
    abandoned_.clear();
  }

  void revoke_grants() {
    for (const auto& [id, weak] : std::exchange(granted_, {})) {
      const std::shared_ptr<Slab> slab = weak.lock();
      if (!slab) continue;
      std::unique_lock lock(slab->mutex);
      const auto revoked = slab->grants.extract(id_);
      lock.unlock();
    }
  }

  uint64_t grant_on(const std::shared_ptr<Heap::Slab>& of_heap) {
    const auto slab = std::static_pointer_cast<Slab>(of_heap);
    const uint64_t grant = slab->id ^ id_;
    if (granted_.contains(slab->id)) return grant;
    Grant made =
        depot_.agent_.expose(slab_grant_name(grant), TensorSet::of_bytes(slab->memory), true);
    std::erase_if(granted_, [](const auto& each) { return each.second.expired(); });
    granted_.emplace(slab->id, slab);
    const std::scoped_lock lock(slab->mutex);
    slab->grants.emplace(id_, std::move(made));
    return grant;
  }

  StoreServer& depot_;
  const uint64_t id_ = random_value<uint64_t>();
  std::map<std::string, std::shared_ptr<Room>> rooms_;
  std::map<uint64_t, std::weak_ptr<Slab>> granted_;
  uint64_t last_hold_ = 0;
  std::map<uint64_t, Keyed> holds_;
  std::vector<Keyed> abandoned_;
};

std::unique_ptr<Service> StoreServer::make_service() {
  return std::make_unique<StoreService>(*this);
}

std::vector<std::shared_ptr<StoreServer::Room>> StoreServer::rooms() {
  std::vector<std::shared_ptr<Room>> live;
  const std::scoped_lock lock(mutex_);
  for (const auto& [name, weak] : rooms_) {
    if (auto room = weak.lock()) live.push_back(std::move(room));
  }
  return live;
}

uint64_t StoreServer::idle() {
  uint64_t bytes = 0;
  for (const auto& room : rooms()) bytes += room->heap().idle();
  return bytes;
}

void StoreServer::trim() {
  for (const auto& room : rooms()) room->heap().trim();
}

std::shared_ptr<StoreServer::Room> StoreServer::open(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(rooms_, [](const auto& each) { return each.second.expired(); });
  std::shared_ptr<Room> room = rooms_[name].lock();
  if (!room) {
    rooms_[name] = room =
        std::make_shared<Room>([this, name](uint64_t least) { return make_slab(name, least); });
  }
  return room;
}

std::shared_ptr<StoreServer::Slab> StoreServer::make_slab(const std::string& name, uint64_t least) {
  // Each slab takes a descriptor, so they grow with the node's use.
  const QuotaUsage room = memory_.room();
  const uint64_t usual = std::max(64 * kMiB, room.used / 8);
  const uint64_t spare = room.free() >= least ? room.free() : room.available();
  const uint64_t size = std::max(least, align_down(std::min(usual, spare), kAlignment));
  auto slab = std::make_shared<Slab>();
  slab->room = take_(name, size);
  slab->memory = Memory(Allocation::create(size, Sharing::kShared));
  return slab;
}

}  // namespace towline::pooling
