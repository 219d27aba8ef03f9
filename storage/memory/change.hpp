#pragma once

#include <cstdint>

namespace towline {

/// One element that differs between two versions of some memory.
struct Change {
  /// The offset of the element's first byte. In `AddedChanges` it is that byte's address.
  uint64_t offset;
  /// The new bits less the old ones, as integers that wrap; or, where the holder says so, the new
  /// bits themselves. Values are never compared as floats, so NaNs and signed zeros stay exact.
  uint64_t value;

  bool operator==(const Change&) const = default;
};

/// Two arrays that a device is to compare, in tiles of `kTileBytes`. The first pass counts each
/// tile's changes. The host then turns the counts into positions, and the second pass lists them.
struct ComparedArrays {
  static constexpr uint64_t kTileBytes = 512;

  /// The addresses of the arrays, and the bytes in each of them and in one element.
  uint64_t now;
  uint64_t before;
  uint64_t size;
  uint64_t width;
  /// The address of a `uint32_t` for each tile.
  uint64_t tiles;
  /// The address of the list, or 0 in the first pass. The changes' offsets count from `now`. The
  /// second pass also makes `before` equal to `now`.
  uint64_t found;
};

/// A list of changes that a device is to add to its memory. No element may occur twice.
struct AddedChanges {
  uint64_t list;
  uint64_t count;
  uint64_t width;
};

}  // namespace towline
