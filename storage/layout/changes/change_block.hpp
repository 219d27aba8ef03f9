#pragma once

#include <span>
#include <string>
#include <vector>

#include <towline/storage/memory/change.hpp>
#include <towline/storage/memory/region.hpp>
#include <towline/storage/memory/run.hpp>

// This is the form in which changed elements travel and are kept; docs/wire.md gives the codes. A
// publisher encodes them, a node moves them to a reader's offsets, and both the node and the reader
// decode them. The functions keep no state, so any thread may call them.

namespace towline {

/// Says what the values of some changes are.
enum class ChangeValues : uint8_t {
  kDifferences,
  /// The values are the new bits, for a reader that has cast the old ones and so cannot add to
  /// them.
  kNewBits,
};

/// The changed elements of one range of memory, in rising order.
struct ChangeBlock {
  /// The first element lies a whole number of elements after the region's start.
  Region region;
  /// The bytes in one element: 1, 2, 4 or 8.
  uint8_t width = 1;
  ChangeValues values = ChangeValues::kDifferences;
  uint64_t count = 0;
  std::string codes = {};

  /// Returns the bytes that the block takes in a message.
  uint64_t wire_size() const { return 34 + codes.size(); }
};

/// Returns the width at which elements of `size` bytes are compared.
inline uint8_t change_width(uint64_t size) { return static_cast<uint8_t>(size < 8 ? size : 8); }

/// Encodes changes as few blocks. A new block starts wherever the offsets do not rise by whole
/// elements.
void encode_changes(std::span<const Change> changes, uint8_t width, ChangeValues values,
                    std::vector<ChangeBlock>& blocks);

/// Replaces `changes` with those of `block`. Throws FormatError unless the block is sound and lies
/// within the first `size` bytes.
void decode_changes(const ChangeBlock& block, uint64_t size, std::vector<Change>& changes);

/// Returns the range of a run's source, with the gaps between its pieces.
inline Region source_range(const Run& run) {
  return {run.source, (run.count - 1) * run.source_stride + run.size};
}

/// Adds to `moved` each of the rising `changes` that `runs` copy, at the offset that it is copied
/// to. `sources` gets the offsets that they came from, unless it is null. Returns false if a run
/// cuts an element, or if the runs interleave so finely that copying would be faster.
bool move_changes(std::span<const Change> changes, uint8_t width, std::span<const Run> runs,
                  std::vector<Change>& moved, std::vector<uint64_t>* sources = nullptr);

}  // namespace towline
