#pragma once

#include <towline/storage/layout/plan.hpp>
#include <towline/storage/layout/recipe.hpp>

namespace towline::pooling {

/// One rank's shards.
struct Manifest {
  std::shared_ptr<const Layout> layout;
  /// For each entry.
  std::vector<Position> positions;

  /// Throws for a position that no tensor has, or that its tensor does not fit.
  static Manifest of(std::shared_ptr<const Layout> layout, const Positions& positions);

  std::string serialize() const;
  static Manifest parse(std::string_view bytes);
};

/// The whole tensors that the ranks' shards make.
struct Assembly {
  /// Packed. Tensors are tied if they are on every rank.
  Layout layout;
  /// For each rank, a bit for each entry: whether it writes that. Ranks that hold the same shard
  /// share the work. A whole tensor comes from the first that has it.
  std::vector<std::string> duties;

  /// Throws MismatchError, naming the tensor, unless the ranks agree on it and cover it exactly.
  static Assembly of(std::span<const Manifest> ranks);
};

/// From a rank's offsets to those of the assembled `whole`.
Plan plan_duties(const Manifest& mine, std::string_view duties, const Layout& whole);

}  // namespace towline::pooling
