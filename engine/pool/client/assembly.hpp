#pragma once

#include <towline/engine/pool/protocol/record.hpp>
#include <towline/storage/layout/plan.hpp>
#include <towline/storage/layout/recipe.hpp>

// These types work out how the shards on a group's ranks make up one version. The function
// `publish_parts` uses them on its caller's thread: each rank sends a ShardManifest to rank 0,
// which assembles them and broadcasts a DraftAssignment.

namespace towline::pooling {

/// Lists the shards that one rank holds.
struct ShardManifest {
  std::shared_ptr<const Layout> layout;
  /// Each entry of the layout has a position in its whole tensor.
  std::vector<Position> positions;

  /// Throws for a position that names no tensor, or that its tensor does not fit.
  static ShardManifest of(std::shared_ptr<const Layout> layout, const Positions& positions);

  std::string serialize() const;
  static ShardManifest parse(std::string_view bytes);
};

/// Describes the whole tensors that the ranks' shards make, and who writes which part.
struct AssembledShards {
  /// The layout is packed. Two tensors are tied in it only if every rank has them tied.
  Layout layout = Layout();
  /// Each rank has a mask with a bit for each entry of its manifest, which is set if it writes that
  /// entry. Ranks that hold the same shard split the work. An unsharded tensor comes from the first
  /// rank that has it.
  Trailing<std::string> write_masks;

  /// Throws MismatchError, naming the tensor, unless the ranks agree on it and cover it exactly.
  static AssembledShards of(std::span<const ShardManifest> ranks);

  /// Returns the plan for what `rank` writes, from the offsets of its shards to those of `layout`.
  Plan plan_writes(const ShardManifest& mine, size_t rank) const;
  /// Works like `plan_writes` for some of the shards, which lie as `part` says, and marks their
  /// entries of the manifest in `is_written`. Throws unless they are as the manifest has them.
  Plan plan_part(const ShardManifest& mine, size_t rank, const Layout& part,
                 std::vector<bool>& is_written) const;
};

/// Rank 0 sends this to tell the others where the draft is, and what each of them writes.
struct DraftAssignment {
  VersionRecord draft;
  /// True if the draft began as a copy of its previous version.
  bool takes_changes = false;
  AssembledShards assembly;
};

}  // namespace towline::pooling
