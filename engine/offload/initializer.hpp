#pragma once

#include <functional>

#include <towline/engine/model_state.hpp>
#include <towline/storage/tensor/arena.hpp>

namespace towline {

/// Makes a model's first values, block by block.
struct Initializer {
  /// Fills the tensors of the block at that path in place; or for "", those in no block. That comes
  /// first, while the blocks are still on `meta`.
  std::function<void(const std::string& block)> fill;
  uint64_t seed = 0;

  /// Calls `fill` with no gradients, and with the generators of the CPU and `device` seeded by
  /// `seed` and the path. So a block's values depend on no other block. The generators are then
  /// put back as they were.
  void run(const std::string& block, const Device* device = nullptr) const;
};

/// Gives the model's tensors that are on `meta` a place in one new arena, and fills them there.
/// If it throws, they are on `meta` again. `adjacent` holds patterns for `find_adjacent`.
Arena initialize(const ModelState& model, const std::vector<std::string>& blocks,
                 const Initializer& initializer, Location location = {},
                 const Adjacent& adjacent = {});

}  // namespace towline
