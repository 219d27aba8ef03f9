#include <algorithm>
#include <map>
#include <unordered_map>

#include <towline/common/codec.hpp>
#include <towline/common/units.hpp>
#include <towline/engine/pool/client/assembly.hpp>
#include <towline/storage/layout/box.hpp>
#include <towline/storage/layout/packing.hpp>

namespace towline::pooling {
namespace {

/// Identifies one entry of one rank's manifest.
struct RankShard {
  size_t rank;
  size_t entry;
};

/// Says where a shard begins along one dimension, and how long the whole tensor is along it.
struct ShardDimension {
  int64_t origin;
  int64_t whole;
};

/// This is a ShardManifest on the wire. It lists every dimension of each layout entry, in order.
struct ManifestMessage {
  std::string layout;
  Trailing<ShardDimension> dimensions;
};

class Assembler {
 public:
  explicit Assembler(std::span<const ShardManifest> ranks) : ranks_(ranks), loads_(ranks.size()) {
    std::unordered_map<std::string_view, size_t> numbers;
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      const auto& entries = ranks[rank].layout->entries();
      write_masks_.emplace_back((entries.size() + 7) / 8, '\0');
      for (size_t entry = 0; entry < entries.size(); ++entry) {
        const auto [found, added] = numbers.emplace(entries[entry].name, shards_.size());
        if (added) shards_.emplace_back();
        shards_[found->second].push_back({rank, entry});
      }
    }
  }

  AssembledShards run() {
    std::vector<Layout::Entry> entries;
    // Each tensor starts where the last one ended, unless it is tied. Packing then keeps the ties.
    uint64_t end = 0;
    std::map<std::pair<size_t, uint64_t>, size_t> by_place;
    for (size_t tensor = 0; tensor < shards_.size(); ++tensor) {
      std::vector<RankShard>& shards = shards_[tensor];
      const RankShard first = shards.front();
      const std::string context = "tensor " + quote(entry(first).name);
      attempt([&] { check_alike(shards); }).within(context).check();
      entries.push_back(
          {entry(first).name, View::contiguous(view(first).dtype, position(first).whole, end)});
      std::erase_if(shards, [&](RankShard shard) { return view(shard).numel() == 0; });
      if (!shards.empty()) {
        const size_t twin =
            by_place.try_emplace({shards[0].rank, view(shards[0]).offset}, tensor).first->second;
        if (twin != tensor && are_tied(shards_[twin], shards)) {
          entries.back().view = entries[twin].view;
          continue;
        }
      }
      View& whole = entries.back().view;
      attempt([&] { assign(shards, whole.numel()); }).within(context).check();
      end = align_up(end + whole.region().size, kAlignment);
    }
    return {pack_layout(Layout(std::move(entries))), std::move(write_masks_)};
  }

 private:
  const Layout::Entry& entry(RankShard shard) const {
    return ranks_[shard.rank].layout->entries()[shard.entry];
  }
  const View& view(RankShard shard) const { return entry(shard).view; }
  const Position& position(RankShard shard) const {
    return ranks_[shard.rank].positions[shard.entry];
  }

  void check_alike(const std::vector<RankShard>& shards) const {
    const auto spell = [&](RankShard shard) {
      return text(view(shard).dtype.name(), format_dims(position(shard).whole), " on rank ",
                  shard.rank);
    };
    for (const RankShard shard : shards) {
      if (view(shard).dtype != view(shards[0]).dtype ||
          position(shard).whole != position(shards[0]).whole) {
        throw MismatchError("it is ", spell(shards[0]), " and ", spell(shard));
      }
    }
  }

  bool are_tied(const std::vector<RankShard>& first, const std::vector<RankShard>& second) const {
    return std::ranges::equal(first, second, [&](RankShard one, RankShard other) {
      return one.rank == other.rank && view(one) == view(other) && position(one) == position(other);
    });
  }

  void assign(const std::vector<RankShard>& shards, uint64_t numel) {
    std::map<TensorBox, RankShard> writers;
    for (const RankShard shard : shards) {
      RankShard& writer =
          writers.try_emplace({position(shard).origin, view(shard).shape}, shard).first->second;
      // The least loaded rank writes a shard. Unsharded tensors all come from the first rank
      // instead, because they may differ by rank, as running statistics do.
      if (view(shard).numel() < numel && loads_[shard.rank] < loads_[writer.rank]) writer = shard;
    }
    std::vector<TensorBox> boxes;
    for (const auto& [box, writer] : writers) {
      boxes.push_back(box);
      loads_[writer.rank] += box.numel() * view(writer).dtype.size();
      char& bits = write_masks_[writer.rank][writer.entry / 8];
      bits = static_cast<char>(static_cast<uint8_t>(bits) | 1U << writer.entry % 8);
    }
    check_cover(boxes, numel);
  }

  std::span<const ShardManifest> ranks_;
  /// Each tensor has a list of its shards, in order of rank.
  std::vector<std::vector<RankShard>> shards_;
  /// This counts the bytes that each rank has been given to write.
  std::vector<uint64_t> loads_;
  std::vector<std::string> write_masks_;
};

}  // namespace

ShardManifest ShardManifest::of(std::shared_ptr<const Layout> layout, const Positions& positions) {
  for (const auto& [name, position] : positions) {
    const Layout::Entry* entry = layout->find(name);
    if (entry == nullptr)
      throw NotFoundError("there is a position for ", quote(name), " but no such tensor");
    attempt([&] { position.check(entry->view.shape); })
        .within("tensor ", quote(entry->name))
        .check();
  }
  ShardManifest manifest{std::move(layout), {}};
  for (const auto& [name, view] : manifest.layout->entries()) {
    const auto found = positions.find(name);
    manifest.positions.push_back(
        found != positions.end() ? found->second : Position{Dims(view.shape.size()), view.shape});
  }
  return manifest;
}

std::string ShardManifest::serialize() const {
  ManifestMessage message{layout->serialize(), {}};
  for (const auto& [origin, whole] : positions) {
    for (size_t dim = 0; dim < origin.size(); ++dim)
      message.dimensions.push_back({origin[dim], whole[dim]});
  }
  return encode(message);
}

ShardManifest ShardManifest::parse(std::string_view bytes) {
  const auto [layout, dimensions] = decode<ManifestMessage>(bytes);
  ShardManifest manifest{std::make_shared<const Layout>(Layout::parse(layout)), {}};
  auto next = dimensions.begin();
  for (const auto& [name, view] : manifest.layout->entries()) {
    Position& position = manifest.positions.emplace_back();
    for (size_t dim = 0; dim < view.shape.size(); ++dim, ++next) {
      if (next == dimensions.end()) throw FormatError("the message ends early");
      position.origin.push_back(next->origin);
      position.whole.push_back(next->whole);
    }
    position.check(view.shape);
  }
  return manifest;
}

AssembledShards AssembledShards::of(std::span<const ShardManifest> ranks) {
  return Assembler(ranks).run();
}

Plan AssembledShards::plan_writes(const ShardManifest& mine, size_t rank) const {
  std::vector<bool> is_written(mine.positions.size());
  return plan_part(mine, rank, *mine.layout, is_written);
}

Plan AssembledShards::plan_part(const ShardManifest& mine, size_t rank, const Layout& part,
                                std::vector<bool>& is_written) const {
  if (rank >= write_masks.size()) throw FormatError("the message ends early");
  Plan plan;
  size_t index = 0;
  for (const auto& [name, view] : part.entries()) {
    const Layout::Entry* listed = mine.layout->find(name, index);
    if (listed == nullptr) throw NotFoundError("the version has no tensor ", quote(name));
    if (listed->view.dtype != view.dtype || listed->view.shape != view.shape) {
      throw MismatchError("tensor ", quote(name), " is ", view.dtype.name(),
                          format_dims(view.shape), ", and was announced as ",
                          listed->view.dtype.name(), format_dims(listed->view.shape));
    }
    index = listed - mine.layout->entries().data();
    is_written[index] = true;
    if ((static_cast<uint8_t>(write_masks[rank].at(index / 8)) & 1U << index % 8) != 0) {
      plan.add(view,
               layout.find(name, index)->view.slice(mine.positions[index].origin, view.shape));
    }
    ++index;
  }
  return plan;
}

}  // namespace towline::pooling
