#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

// These functions fit a model into a memory budget. PlacedWeights calls them on the thread that
// makes a streamer, and `HostStore::cache` calls `choose_evenly`. They keep no state.

namespace towline {

/// The memory that a model needs on the device where it runs.
struct MemoryNeeds {
  /// Each block's size in bytes, in running order.
  std::vector<uint64_t> blocks;
  /// The bytes of the tensors that are in no block.
  uint64_t fixed = 0;
  /// The scratch memory that a fetch takes besides its own slot, counted in slots.
  size_t scratch_slots = 0;
};

struct MemoryPlan {
  /// Whether each block is streamed. A block with no bytes is never streamed.
  std::vector<bool> streamed;
  /// The number of slots. Each slot is as large as the largest streamed block.
  size_t slots = 0;
};

/// Chooses the blocks to stream and the number of slots. Without a `budget` every block is
/// streamed, by default with a `prefetch` of 1.
///
/// With a budget, as few bytes as possible are streamed. The resident blocks are spaced evenly, so
/// that the link works while they compute. The default prefetch is then 2 if the budget has room
/// for six of the largest block, and otherwise 1, or 0 if even 1 does not fit. If nothing fits,
/// this throws InvalidArgumentError with the smallest budget that would.
MemoryPlan plan_memory(const MemoryNeeds& needs, std::optional<uint64_t> budget,
                       std::optional<size_t> prefetch);

/// Chooses items at even intervals until no more of `sizes` fit in `room`. Returns true for each
/// chosen item.
std::vector<bool> choose_evenly(std::span<const uint64_t> sizes, uint64_t room);

/// Throws InvalidArgumentError, naming `what` and the minimum, if `budget` is less than `least`.
void check_budget(const char* what, uint64_t budget, uint64_t least);

}  // namespace towline
