#pragma once

#include <functional>

#include <towline/engine/model_state.hpp>
#include <towline/storage/tensor/arena.hpp>

namespace towline {

/// Makes a model's initial values, block by block.
struct Initializer {
  /// Fills in place the tensors of the block at the given path. For the path "" it fills the
  /// tensors that are in no block. That call comes first, while the blocks are still on `meta`.
  std::function<void(const std::string& block)> fill;
  uint64_t seed = 0;

  /// Calls `fill` with gradients off, and with the generators of the CPU and `device` seeded from
  /// `seed` and the path, so that a block's values depend on no other block. Afterwards it restores
  /// the generators' states.
  void run(const std::string& block, const Device* device = nullptr) const;
};

/// Gives the model's tensors that are on `meta` a place in one new arena, and fills them there. If
/// this throws, the tensors are on `meta` again. `adjacent` holds patterns for `find_adjacent`.
Arena initialize(const ModelState& model, const std::vector<std::string>& blocks,
                 const Initializer& initializer, Location location = {},
                 const Adjacent& adjacent = {});

}  // namespace towline
