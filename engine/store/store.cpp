#include <algorithm>
#include <list>
#include <utility>

#include <towline/engine/base/peer_cache.hpp>
#include <towline/engine/store/protocol.hpp>
#include <towline/engine/store/slab_allocator.hpp>
#include <towline/engine/store/store.hpp>
#include <towline/storage/layout/packing.hpp>
#include <towline/transport/initiator/urgency.hpp>
#include <towline/transport/io/scoped_transfers.hpp>

namespace towline {
namespace {

using pooling::EndHold;
using pooling::kStoreApi;
using enum pooling::HoldOutcome;

Adjacent find_columns(const std::vector<Layout::Entry>& entries, size_t column) {
  Adjacent lists;
  for (size_t start = 0; column > 1 && start < entries.size(); start += column) {
    const auto members =
        std::span(entries).subspan(start, std::min(column, entries.size() - start));
    const auto alike = [&](const auto& entry) { return entry.view.dtype == members[0].view.dtype; };
    if (!std::ranges::all_of(members, alike)) continue;
    std::vector<std::string>& names = lists.emplace_back();
    for (const Layout::Entry& member : members) names.push_back(member.name);
  }
  return lists;
}

std::shared_ptr<pooling::Slab> make_batch_slab(uint64_t least) {
  auto slab = std::make_shared<pooling::Slab>();
  // The slab has room for a slightly larger batch. Pages that are never touched take no memory.
  slab->memory = Memory(Allocation::create(align_up(std::max(least + least / 4, 16 * kMiB), kMiB)));
  return slab;
}

/// One node, and the indices of a call's keys that lie on it.
struct NodeKeys {
  Peer peer;
  std::vector<size_t> indices = {};
};

/// One call's hold on one node, and its transfers. `Request` is ReserveValues or LookUpValues.
/// If the call throws, the destructor cancels the transfers and gives the hold up.
template <class Request>
class NodeSession {
 public:
  static constexpr bool kWrites = std::is_same_v<Request, pooling::ReserveValues>;

  NodeSession(NodeKeys keys, const Request& request)
      : node(std::move(keys)), store_(request.store), reply_(kStoreApi.ask(node.peer, request)) {}
  NodeSession(const NodeSession&) = delete;
  NodeSession& operator=(const NodeSession&) = delete;
  ~NodeSession() {
    transfers.cancel();
    if (hold_ended_ || !reply_.answered().outcome().ok()) return;
    const bool may_land = kWrites && std::ranges::any_of(transfers, &Event::failed);
    static_cast<void>(attempt([&] {
      hold_ = reply_.get().hold;
      may_land ? end_hold<kAbandon>() : end_hold<kRelease>();
    }));
  }

  /// Waits for the node's reply, and returns its item for each of `node.indices`.
  auto await_items() {
    auto [hold, items] = reply_.get();
    hold_ = hold;
    if (items.size() < node.indices.size()) throw FormatError("the message ends early");
    return std::move(items);
  }

  template <pooling::HoldOutcome kOutcome>
  Event end_hold() {
    Event ended = kStoreApi.ask(node.peer, EndHold<kOutcome>{store_, hold_}).answered();
    hold_ended_ = true;
    return ended;
  }

  const NodeKeys node;
  /// Maps each of the node's grants to the bytes that go to it, or come from it.
  std::map<uint64_t, Plan> plans;
  ScopedTransfers transfers;

 private:
  const std::string_view store_;
  const rpc::PendingReply<typename Request::Reply> reply_;
  uint64_t hold_ = 0;
  bool hold_ended_ = false;
};

/// Runs the transfers that the sessions have planned, `nbytes` in all, and then ends their holds.
template <class Session>
void run_transfers(std::list<Session>& sessions, const Memory& local, uint64_t nbytes) {
  const auto start = Session::kWrites ? &Peer::write_planned : &Peer::read_planned;
  const std::optional<Event> gate = gate_for(local);
  std::vector<Transfer> all;
  for (Session& session : sessions) {
    for (auto& [grant, plan] : session.plans) {
      all.push_back(session.transfers.emplace_back((session.node.peer.*start)(
          pooling::slab_grant_name(grant),
          {local, std::move(plan), is_urgent_by_default(nbytes), gate})));
    }
  }
  Transfer::all(std::move(all)).wait();
  // A read waits for the reply to its release too, which shows that the hold outlasted the read.
  constexpr pooling::HoldOutcome kOutcome = Session::kWrites ? kCommit : kRelease;
  std::vector<Event> replies;
  for (Session& session : sessions) replies.push_back(session.template end_hold<kOutcome>());
  for (const Event& reply : replies) reply.wait();
}

}  // namespace

/// The state that the copies of one `Store` share.
struct Store::StoreClient {
  StoreClient(Agent agent, std::string store, std::vector<std::string> addresses)
      : peers(std::move(agent), {}), name(std::move(store)), nodes(std::move(addresses)) {
    if (nodes.empty()) throw InvalidArgumentError("a store needs at least one node");
    std::ranges::sort(nodes);
    for (const std::string& node : nodes) peers.dial(node);
    std::vector<Event> replies;
    replies.reserve(nodes.size());
    for (const std::string& node : nodes) {
      replies.push_back(kStoreApi.ask(peers.connect(node), pooling::OpenStore{name}).answered());
    }
    for (const Event& reply : replies) reply.wait();
  }

  /// Splits a call's keys among their nodes, and connects to those. `key_of` gives an item's key.
  template <class Items, class KeyOf = std::identity>
  std::map<size_t, NodeKeys> split(const Items& items, KeyOf key_of = {}) {
    std::map<size_t, NodeKeys> by_node;
    for (size_t index = 0; index < items.size(); ++index) {
      const size_t node = pooling::digest_of(std::invoke(key_of, items[index])) % nodes.size();
      if (!by_node.contains(node)) by_node.emplace(node, NodeKeys{peers.connect(nodes[node])});
      by_node.at(node).indices.push_back(index);
    }
    return by_node;
  }

  pooling::PeerCache peers;
  const std::string name;
  std::vector<std::string> nodes;
  /// Holds the results of `get`, and the staging copies of `put`.
  pooling::SlabAllocator allocator{make_batch_slab};
};

Store::Store(Agent agent, std::string name, std::vector<std::string> nodes)
    : state_(make_process_bound<StoreClient>(std::move(agent), std::move(name), std::move(nodes))) {
}

void Store::put(const TensorSet& values, const std::vector<uint8_t>& tags) const {
  const auto& entries = values.layout().entries();
  if (tags.size() != entries.size()) {
    throw InvalidArgumentError("there are ", tags.size(), " tags for ", entries.size(), " values");
  }
  std::shared_ptr<const pooling::SlabBlock> staged;  // This must outlive the sessions' transfers.
  std::list<NodeSession<pooling::ReserveValues>> sessions;
  uint64_t nbytes = 0;
  pooling::ValueDescription description;  // One is reused, to save an allocation for each value.
  for (auto& [number, node] : state_->split(entries, &Layout::Entry::name)) {
    pooling::ReserveValues request{state_->name};
    for (const size_t index : node.indices) {
      const auto& [key, view] = entries[index];
      description.tag = tags[index];
      description.dtype = view.dtype.id();
      description.shape.assign(view.shape.begin(), view.shape.end());
      request.values.push_back({key, encode(description), view.numel() * view.dtype.size()});
      nbytes += request.values.back().size;
    }
    sessions.emplace_back(std::move(node), request);
  }

  // Each batch lies in new memory. Copying it to a slab is cheaper than registering that memory.
  TensorSet source = values;
  const auto registers = [](const auto& session) { return session.node.peer.registers_memory(); };
  if (!values.memory().on_device() && std::ranges::any_of(sessions, registers)) {
    const Layout packed = pack_layout(values.layout());
    staged = state_->allocator.allocate(packed.nbytes());
    std::vector<Layout::Entry> moved = packed.entries();
    for (Layout::Entry& entry : moved) entry.view.offset += staged->region.start;
    source = {std::make_shared<Layout>(std::move(moved)), staged->slab->memory};
    values.copy_to(source);
  }

  for (auto& session : sessions) {
    const auto locations = session.await_items();
    for (size_t item = 0; item < session.node.indices.size(); ++item) {
      const View& view = source.layout().entries()[session.node.indices[item]].view;
      const auto [grant, offset] = locations[item];
      session.plans[grant].add(view, View::contiguous(view.dtype, view.shape, offset));
    }
  }
  run_transfers(sessions, source.memory(), nbytes);
}

StoreBatch Store::get(const std::vector<std::string>& keys, size_t column) const {
  std::shared_ptr<const pooling::SlabBlock> block;  // This must outlive the sessions' transfers.
  std::list<NodeSession<pooling::LookUpValues>> sessions;
  for (auto& [number, node] : state_->split(keys)) {
    pooling::LookUpValues request{state_->name};
    for (const size_t index : node.indices) request.keys.emplace_back(keys[index]);
    sessions.emplace_back(std::move(node), request);
  }
  std::vector<Layout::Entry> entries(keys.size());
  std::vector<uint8_t> tags(keys.size());
  std::vector<pooling::ValueLocation> locations(keys.size());
  for (auto& session : sessions) {
    const auto found = session.await_items();
    for (size_t item = 0; item < session.node.indices.size(); ++item) {
      const size_t index = session.node.indices[item];
      auto [tag, dtype, shape] = decode<pooling::ValueDescription>(found[item].description);
      entries[index] = {std::to_string(index),
                        View::contiguous(DType::from_id(dtype), std::move(shape))};
      tags[index] = tag;
      locations[index] = found[item].location;
    }
  }

  Adjacent adjacent = find_columns(entries, column);
  const auto layout = std::make_shared<Layout>(pack_separately(std::move(entries), adjacent));
  block = state_->allocator.allocate(layout->nbytes());
  for (auto& session : sessions) {
    for (const size_t index : session.node.indices) {
      const Region to = layout->entries()[index].view.region();
      const auto [grant, offset] = locations[index];
      session.plans[grant].add({offset, block->region.start + to.start, to.size});
    }
  }
  // The transport is given the whole slab, so that it finds the slab's registration again.
  const Memory& slab = block->slab->memory;
  run_transfers(sessions, slab, layout->nbytes());
  const auto owner = std::make_shared<Allocation>(slab.spans()[0].data + block->region.start,
                                                  layout->nbytes(), block);
  return {{layout, Memory(owner)}, std::move(tags), std::move(adjacent)};
}

void Store::erase(const std::vector<std::string>& keys) const {
  std::vector<Event> replies;
  for (const auto& [number, node] : state_->split(keys)) {
    pooling::EraseValues request{state_->name};
    for (const size_t index : node.indices) request.keys.emplace_back(keys[index]);
    replies.push_back(kStoreApi.ask(node.peer, request).answered());
  }
  for (const Event& reply : replies) reply.wait();
}

void Store::close() const { state_->peers.close(); }

}  // namespace towline
