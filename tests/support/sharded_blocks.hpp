#pragma once

#include <towline/engine/offload/placement/sharded_store.hpp>
#include <towline/engine/offload/schedule/slot_ring.hpp>

#include "support/blocks.hpp"
#include "support/expect.hpp"

namespace towline::test {

/// One rank's part of four blocks. The last block is too small for every rank to have some of it.
struct ShardedBlocks {
  static constexpr uint64_t kBytes = 2 * 70'001 + 300'000 + 8;

  ShardedBlocks(const Group& group, Device* on, uint64_t seed = 1) : device(on) {
    std::vector<std::string> names;
    for (const int64_t size : {70'001, 300'000, 70'001, 8}) {
      const Layout::Entry entry{text('t', names.size()), View::contiguous({}, {size})};
      names.push_back(entry.name);
      layouts.push_back(std::make_shared<const Layout>(std::vector{entry}));
    }
    store = std::make_shared<ShardedStore>(layouts, names, group, device);
    for (size_t block = 0; block < layouts.size(); ++block) {
      const TensorSet values = TensorSet::allocate(layouts[block]);
      fill(values, seed);
      store->keep(block, values);
    }
    store->open();
  }

  /// Streams these blocks, and expects each to be whole.
  void run(const std::vector<size_t>& blocks) const {
    SlotRing ring(store, 2, device);
    for (const size_t block : blocks) {
      EXPECT_TRUE(holds({layouts[block], ring.acquire({block})}, 1)) << "block " << block;
      ring.release();
    }
  }

  Device* device;
  BlockLayouts layouts;
  std::shared_ptr<ShardedStore> store;
};

}  // namespace towline::test
