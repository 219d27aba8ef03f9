#include <algorithm>
#include <utility>

#include <towline/engine/base/peer_cache.hpp>
#include <towline/engine/store/heap.hpp>
#include <towline/engine/store/protocol.hpp>
#include <towline/engine/store/store.hpp>
#include <towline/storage/layout/packing.hpp>

namespace towline {
namespace {

using pooling::Heap;
using pooling::Place;
using pooling::StoreVerb;

std::string describe_value(const View& view, uint8_t tag) {
  Encoder out;
  out.put(tag).put(view.dtype.id());
  for (const int64_t size : view.shape) out.put(size);
  return out.take();
}

std::pair<View, uint8_t> parse_value(std::string_view description) {
  Decoder in(description);
  const auto tag = in.get<uint8_t>();
  const DType dtype = DType::from_id(in.get<uint8_t>());
  Dims shape;
  while (!in.empty()) shape.push_back(in.get<int64_t>());
  return {View::contiguous(dtype, std::move(shape)), tag};
}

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

std::shared_ptr<Heap::Slab> make_batch_slab(uint64_t least) {
  auto slab = std::make_shared<Heap::Slab>();
  // With room for a batch that is a little larger. What is never touched takes no memory.
  slab->memory = Memory(Allocation::create(align_up(std::max(least + least / 4, 16 * kMiB), kMiB)));
  return slab;
}

/// One call's dealings with one node. A hold that it still has when it is dropped is released.
class Visit {
 public:
  Visit(Peer peer, std::string_view store) : peer_(std::move(peer)), store_(store) {}
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit() {
    Transfer::all(transfers_).cancel();
    if (!holds_ || !answered_.outcome().ok()) return;
    const auto failed = [](const Transfer& transfer) { return !transfer.outcome().ok(); };
    const bool may_land = writes_ && std::ranges::any_of(transfers_, failed);
    static_cast<void>(
        attempt([&] { end_hold(may_land ? StoreVerb::kAbandon : StoreVerb::kRelease); }));
  }

  const Peer& peer() const { return peer_; }

  /// The call's keys that lie on this node, by index.
  std::vector<size_t> indices;

  Encoder request(StoreVerb verb) const {
    return std::move(pooling::versioned().put(verb).put_string(store_));
  }

  void ask(Encoder request, bool for_hold = false) {
    answer_ = std::make_shared<std::string>();
    answered_ = peer_.ask(pooling::kStoreService, request.take(), answer_);
    holds_ = for_hold;
  }

  /// What follows any hold's number.
  Decoder await() const {
    answered_.wait();
    Decoder in(*answer_);
    if (holds_) in.get<uint64_t>();
    return in;
  }

  void end_hold(StoreVerb verb) {
    ask(std::move(request(verb).put(Decoder(*answer_).get<uint64_t>())));
  }

  /// By grant.
  std::map<uint64_t, Plan> plans;

  void start(const Memory& local, bool writes) {
    constexpr uint64_t kMostUrgent = kMiB;
    writes_ = writes;
    const std::optional<Event> gate = gate_for(local);
    for (auto& [grant, plan] : plans) {
      const bool urgent = plans.size() == 1 && plan.nbytes() <= kMostUrgent;
      transfers_.push_back((peer_.*(writes ? &Peer::write_planned : &Peer::read_planned))(
          pooling::slab_grant_name(grant), {local, std::move(plan), urgent, gate}));
    }
  }

  Transfer moved() const { return Transfer::all(transfers_); }

 private:
  const Peer peer_;
  const std::string_view store_;
  Event answered_;
  std::shared_ptr<std::string> answer_;
  bool holds_ = false;
  bool writes_ = false;
  std::vector<Transfer> transfers_;
};

/// By node.
using Visits = std::map<size_t, Visit>;

/// Moves what the visits have planned, and then ends their holds with `verb`.
void carry_out(Visits& visits, const Memory& local, StoreVerb verb) {
  std::vector<Transfer> parts;
  for (auto& [node, visit] : visits) {
    visit.start(local, verb == StoreVerb::kCommit);
    parts.push_back(visit.moved());
  }
  Transfer::all(std::move(parts)).wait();
  // The answer to a Release shows that the hold lasted through the read.
  for (auto& [node, visit] : visits) visit.end_hold(verb);
  for (const auto& [node, visit] : visits) visit.await();
}

}  // namespace

class Store::State {
 public:
  State(Agent agent, std::string name, std::vector<std::string> nodes)
      : roster(std::move(agent), {}), name_(std::move(name)), nodes_(std::move(nodes)) {
    if (nodes_.empty()) throw InvalidArgumentError("a store needs at least one node");
    std::ranges::sort(nodes_);
    for (const std::string& node : nodes_) roster.dial(node);
    Visits visits;
    for (size_t node = 0; node < nodes_.size(); ++node) {
      Visit& visit = visit_to(visits, node);
      visit.ask(visit.request(StoreVerb::kOpen));
    }
    for (const auto& [node, visit] : visits) visit.await();
  }

  /// Sends each node its keys, each followed by what `add` puts.
  Visits ask(StoreVerb verb, size_t count, const std::function<const std::string&(size_t)>& key_at,
             const std::function<void(Encoder&, size_t)>& add = {}) {
    Visits visits;
    for (size_t index = 0; index < count; ++index) {
      visit_to(visits, pooling::digest_of(key_at(index)) % nodes_.size()).indices.push_back(index);
    }
    for (auto& [node, visit] : visits) {
      Encoder out = visit.request(verb);
      for (const size_t index : visit.indices) {
        out.put_string(key_at(index));
        if (add) add(out, index);
      }
      visit.ask(std::move(out), verb != StoreVerb::kErase);
    }
    return visits;
  }

  pooling::PeerCache roster;
  Heap heap{make_batch_slab};

 private:
  Visit& visit_to(Visits& visits, size_t node) {
    if (const auto found = visits.find(node); found != visits.end()) return found->second;
    return visits.try_emplace(node, roster.connect(nodes_[node]), name_).first->second;
  }

  const std::string name_;
  std::vector<std::string> nodes_;
};

Store::Store(Agent agent, std::string name, std::vector<std::string> nodes)
    : state_(make_process_bound<State>(std::move(agent), std::move(name), std::move(nodes))) {}

void Store::put(const TensorSet& values, const std::vector<uint8_t>& tags) const {
  const auto& entries = values.layout().entries();
  if (tags.size() != entries.size()) {
    throw InvalidArgumentError("there are ", tags.size(), " tags for ", entries.size(), " values");
  }
  std::shared_ptr<const Heap::Block> staged;  // It outlasts the visits' transfers.
  Visits visits = state_->ask(
      StoreVerb::kReserve, entries.size(),
      [&](size_t index) -> const std::string& { return entries[index].name; },
      [&](Encoder& out, size_t index) {
        const View& view = entries[index].view;
        out.put_string(describe_value(view, tags[index])).put(view.numel() * view.dtype.size());
      });

  // Each batch lies in new memory, and a copy spares registering that.
  TensorSet source = values;
  const auto registers = [](const auto& each) { return each.second.peer().registers_memory(); };
  if (!values.memory().on_device() && std::ranges::any_of(visits, registers)) {
    const Layout packed = pack_layout(values.layout());
    staged = state_->heap.take(packed.nbytes());
    std::vector<Layout::Entry> moved = packed.entries();
    for (Layout::Entry& entry : moved) entry.view.offset += staged->region.start;
    source = {std::make_shared<Layout>(std::move(moved)), staged->slab->memory};
    values.copy_to(source);
  }

  for (auto& [node, visit] : visits) {
    Decoder in = visit.await();
    for (const size_t index : visit.indices) {
      const View& view = source.layout().entries()[index].view;
      const auto place = in.get<Place>();
      visit.plans[place.grant].add(view, View::contiguous(view.dtype, view.shape, place.offset));
    }
  }
  carry_out(visits, source.memory(), StoreVerb::kCommit);
}

Store::Batch Store::get(const std::vector<std::string>& keys, size_t column) const {
  std::shared_ptr<const Heap::Block> block;  // It outlasts the visits' transfers.
  Visits visits = state_->ask(StoreVerb::kLookUp, keys.size(),
                              [&](size_t index) -> const std::string& { return keys[index]; });
  std::vector<Layout::Entry> entries(keys.size());
  std::vector<uint8_t> tags(keys.size());
  std::vector<Place> places(keys.size());
  for (const auto& [node, visit] : visits) {
    Decoder in = visit.await();
    for (const size_t index : visit.indices) {
      entries[index].name = std::to_string(index);
      std::tie(entries[index].view, tags[index]) = parse_value(in.get_string());
      places[index] = in.get<Place>();
    }
  }

  Adjacent adjacent = find_columns(entries, column);
  const auto layout = std::make_shared<Layout>(pack_separately(std::move(entries), adjacent));
  block = state_->heap.take(layout->nbytes());
  for (auto& [node, visit] : visits) {
    for (const size_t index : visit.indices) {
      const Region to = layout->entries()[index].view.region();
      visit.plans[places[index].grant].add(
          {places[index].offset, block->region.start + to.start, to.size});
    }
  }
  // The transport sees the whole slab, and so finds its registration again.
  const Memory& slab = block->slab->memory;
  carry_out(visits, slab, StoreVerb::kRelease);
  const auto owner = std::make_shared<Allocation>(slab.spans()[0].data + block->region.start,
                                                  layout->nbytes(), block);
  return {{layout, Memory(owner)}, std::move(tags), std::move(adjacent)};
}

void Store::erase(const std::vector<std::string>& keys) const {
  const Visits visits =
      state_->ask(StoreVerb::kErase, keys.size(),
                  [&](size_t index) -> const std::string& { return keys[index]; });
  for (const auto& [node, visit] : visits) visit.await();
}

void Store::close() const { state_->roster.close(); }

}  // namespace towline
