#include <towline/engine/offload/placement/sharded_store.hpp>
#include <towline/storage/memory/checksum.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline {
namespace {

Region shard_of(uint64_t nbytes, int rank, int ranks) {
  const uint64_t each = align_up((nbytes + ranks - 1) / ranks, kAlignment);
  const uint64_t start = std::min(each * rank, nbytes);
  return {start, std::min(each, nbytes - start)};
}

uint64_t checksum_of(const TensorSet& values) {
  Checksum sum;
  const std::string layout = values.layout().serialize();
  sum.add(std::as_bytes(std::span(layout)));
  Memory::Locator locator(values.memory());
  for (const Layout::Extent& extent : values.layout().extents()) {
    locator.each_part(extent.region, [&](std::span<const std::byte> part) { sum.add(part); });
  }
  return sum.value();
}

}  // namespace

ShardedStore::ShardedStore(BlockLayouts layouts, std::vector<std::string> names, Group group,
                           Device* device)
    : BlockStore(std::move(layouts)),
      names_(std::move(names)),
      group_(std::move(group)),
      shards_(names_.size()) {
  std::vector<Layout::Entry> own;
  for (size_t block = 0; block < names_.size(); ++block) {
    const auto& layout = this->layouts()[block];
    if (!layout) continue;
    for (int rank = 0; rank < group_.size(); ++rank) {
      const auto [start, size] = shard_of(layout->nbytes(), rank, group_.size());
      const Layout::Entry bytes{names_[block],
                                View::contiguous({}, {static_cast<int64_t>(size)}, start)};
      shards_[block].push_back(std::make_shared<const Layout>(std::vector{bytes}));
    }
    own.push_back(shards_[block][group_.rank()]->entries().front());
  }
  own_shards_ = TensorSet::allocate(
      pack_separately(std::move(own)),
      device != nullptr ? Location::pinned(*device, Sharing::kShared) : Sharing::kShared);
}

ShardedStore::~ShardedStore() = default;

uint64_t ShardedStore::most_host_bytes(const BlockLayouts& layouts, int ranks) {
  uint64_t bytes = 0;
  for (const auto& layout : layouts) {
    if (layout) bytes += align_up(shard_of(layout->nbytes(), 0, ranks).size, kAlignment);
  }
  return bytes;
}

void ShardedStore::keep(size_t block, const TensorSet& values) {
  group_.agree(text("offload on weights whose block ", quote(names_[block]), " has the checksum ",
                    std::hex, checksum_of(values)));
  const auto& shard = shards_[block][group_.rank()];
  const Layout::Entry& place = *own_shards_.layout().find(names_[block]);
  TensorSet(shard, values.memory())
      .copy_to({std::make_shared<const Layout>(std::vector{place}), own_shards_.memory()});
}

void ShardedStore::open() { window_.emplace(group_.share(own_shards_)); }

void ShardedStore::gather_from_now_on(const std::function<void()>& prepare) {
  gatherer_ = std::make_unique<Loop>("towline-gather");
  const Event ready;
  gatherer_->post([&, ready] {
    ready.set(attempt([&] {
      prepare();
      reservation_ = group_.reserve_for(std::this_thread::get_id());
    }));
  });
  ready.outcome().check();
}

Transfer ShardedStore::read(size_t block, const Memory& into, std::optional<Event> after) {
  if (!window_) throw InvalidArgumentError("the shards are not open");
  std::vector<Transfer> parts;
  try {
    // Each rank starts with the next rank, so that the ranks do not all read from one at once.
    for (int step = 1; step <= group_.size(); ++step) {
      const int rank = (group_.rank() + step) % group_.size();
      const TensorSet shard(shards_[block][rank], into);
      if (shard.layout().nbytes() == 0) continue;
      parts.push_back(rank == group_.rank() ? copier_.copy(own_shards_, shard, after)
                                            : window_->read(rank, shard, {.after = after}));
    }
  } catch (...) {
    Transfer::all(std::move(parts)).cancel();
    throw;
  }
  return Transfer::all(std::move(parts));
}

Transfer ShardedStore::fetch(size_t block, const Memory& into, std::optional<Event> after) {
  if (!gatherer_) return read(block, into, std::move(after));
  // The transfer cannot be cancelled, since the other ranks' all-gathers would then never end.
  const Event ended;
  const bool posted =
      gatherer_->post([this, block, into, start_after = gate_for(into, after), ended] {
        if (failure_.ok()) failure_ = attempt([&] { gather(block, into, start_after); });
        ended.set(failure_);
      });
  if (!posted) throw InvalidArgumentError("the shards belong to the parent process");
  return {ended, {}};
}

void ShardedStore::gather(size_t block, const Memory& into, const std::optional<Event>& after) {
  std::vector<TensorSet> places;
  try {
    if (after) after->outcome().check();
    for (const auto& shard : shards_[block]) places.emplace_back(shard, into);
    own_shards_.copy_to(places[group_.rank()]);
  } catch (...) {
    group_.refuse(Status::current());
    throw;
  }
  group_.all_gather(places[group_.rank()], places);
  if (Device* device = into.sole_device()) device->current_stream()->mark()->wait();
}

void ShardedStore::close() {
  gatherer_ = nullptr;
  reservation_ = nullptr;
  if (failure_.ok()) group_.agree("detach");
  window_.reset();
}

}  // namespace towline
