#pragma once

#include <towline/storage/layout/recipe.hpp>

// This header works out which views of a source make up the tensor that a recipe describes. The
// planner, LayerLoader and RecordedSource call it. It has no state, so any thread may use it.

namespace towline {

/// A box of a larger tensor: `view` holds the elements from `origin` on.
struct Shard {
  View view;
  Dims origin;
};

/// The tensor that a recipe's parts make, as the views of a source that cover it.
struct JoinedShards {
  DType dtype;
  Dims shape;
  std::vector<Shard> shards;
};

/// Joins `parts`, of which there is at least one, along `dim`. With `stacks`, it joins them along a
/// new dimension at `dim`. Throws NotFoundError or MismatchError unless `source` has the parts and
/// they fit together.
JoinedShards join_parts(const Layout& source, std::span<const Excerpt> parts, int64_t dim,
                        bool stacks = false);

/// Throws NotFoundError for a tensor that the layout on that `side` of a copy lacks.
[[noreturn]] void throw_missing_tensor(std::string_view name, const Layout& in,
                                       std::string_view side);

}  // namespace towline
