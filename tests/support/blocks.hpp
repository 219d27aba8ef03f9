#pragma once

#include <towline/engine/offload/placement/block_store.hpp>

#include "support/patterns.hpp"

// These helpers are for tests in which each of the tensors "t0", "t1"... is a block.

namespace towline::test {

inline BlockLayouts block_each(const Layout& tensors) {
  BlockLayouts blocks;
  for (const Layout::Entry& entry : tensors.entries()) {
    blocks.push_back(std::make_shared<Layout>(pack_separately({entry})));
  }
  return blocks;
}

inline std::shared_ptr<BlockStore> store_of(const std::shared_ptr<const Source>& source) {
  return std::make_shared<SourceStore>(block_each(source->layout()), source);
}

/// Returns a store whose blocks hold what `fill` writes.
inline std::shared_ptr<HostStore> home_of(const BlockLayouts& blocks, Location location) {
  std::vector<Memory> copies;
  for (const auto& layout : blocks) {
    const TensorSet copy = TensorSet::allocate(layout, location);
    fill(copy, 1);
    copies.push_back(copy.memory());
  }
  return std::make_shared<HostStore>(blocks, std::move(copies));
}

}  // namespace towline::test
