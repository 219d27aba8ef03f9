#pragma once

#include <towline/engine/pool/protocol/record.hpp>
#include <towline/storage/layout/plan.hpp>
#include <towline/storage/layout/recipe.hpp>

namespace towline::pooling {

/// One rank's shards.
struct ShardManifest {
  std::shared_ptr<const Layout> layout;
  /// For each entry.
  std::vector<Position> positions;

  /// Throws for a position that no tensor has, or that its tensor does not fit.
  static ShardManifest of(std::shared_ptr<const Layout> layout, const Positions& positions);

  std::string serialize() const;
  static ShardManifest parse(std::string_view bytes);
};

/// The whole tensors that the ranks' shards make.
struct AssembledShards {
  /// Packed. Tensors are tied if they are on every rank.
  Layout layout = Layout();
  /// For each rank, a bit for each entry: whether it writes that. Ranks that hold the same shard
  /// share the work. A whole tensor comes from the first that has it.
  Trailing<std::string> write_masks;

  /// Throws MismatchError, naming the tensor, unless the ranks agree on it and cover it exactly.
  static AssembledShards of(std::span<const ShardManifest> ranks);

  /// Returns the plan for what `rank` writes, from the offsets of its shards to those of `layout`.
  Plan plan_writes(const ShardManifest& mine, size_t rank) const;
};

/// The message in which rank 0 tells the others where the draft is, and what each of them writes.
struct DraftAssignment {
  VersionRecord draft;
  AssembledShards assembly;
};

}  // namespace towline::pooling
