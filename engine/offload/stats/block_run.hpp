#pragma once

#include <cstddef>
#include <cstdint>

namespace towline {

enum class Phase : uint8_t { kForward, kBackward };

/// One run of one block.
struct BlockRun {
  size_t block;
  Phase phase = Phase::kForward;
};

/// Whether `next` is the first visit of a forward pass, as far as the order of the two can tell.
inline bool begins_pass(BlockRun last, BlockRun next) {
  return next.phase == Phase::kForward &&
         (last.phase != Phase::kForward || next.block <= last.block);
}

}  // namespace towline
