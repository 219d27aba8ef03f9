#pragma once

#include <cstddef>
#include <cstdint>

namespace towline {

enum class Phase : uint8_t { kForward, kBackward };

/// One run of one block, forward or backward. StreamerState makes one each time that a block
/// starts, and passes it to SlotRing, BlockPredictor and BlockTimer. It is a plain value that any
/// thread may use.
struct BlockRun {
  size_t block;
  Phase phase = Phase::kForward;
};

/// Returns true if `next` begins a forward pass, as far as the order of the two runs can tell.
inline bool begins_pass(BlockRun last, BlockRun next) {
  return next.phase == Phase::kForward &&
         (last.phase != Phase::kForward || next.block <= last.block);
}

}  // namespace towline
