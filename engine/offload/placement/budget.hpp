#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace towline {

/// What a model needs in the memory that it runs in.
struct MemoryNeeds {
  /// Each block's bytes, in running order.
  std::vector<uint64_t> blocks;
  /// The tensors that are in no block.
  uint64_t fixed = 0;
  /// How many slots' worth a fetch takes besides its own slot.
  size_t scratch_slots = 0;
};

struct MemoryPlan {
  /// By block. One with no bytes is never streamed.
  std::vector<bool> streamed;
  /// Each as large as the largest block that is.
  size_t slots = 0;
};

/// Without a `budget`, every block is streamed, by default with a `prefetch` of 1.
///
/// With one, as few bytes as it allows are streamed, and the blocks that stay are spread evenly, so
/// that the link works while they compute. The default prefetch is then 2 if six of the largest
/// blocks would fit, else 1 if that can be had, else 0. Throws InvalidArgumentError, with the least
/// that would do, if nothing fits.
MemoryPlan plan_memory(const MemoryNeeds& needs, std::optional<uint64_t> budget,
                       std::optional<size_t> prefetch);

/// Chooses among `sizes` at even intervals, until no more fit in `room`.
std::vector<bool> choose_evenly(std::span<const uint64_t> sizes, uint64_t room);

/// Throws InvalidArgumentError, naming `what` and the minimum, if `budget` is less than `least`.
void check_budget(const char* what, uint64_t budget, uint64_t least);

}  // namespace towline
