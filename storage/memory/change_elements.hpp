#pragma once

#include <towline/storage/memory/anywhere.hpp>
#include <towline/storage/memory/change.hpp>

// This header has the arithmetic of the kernels that find and add changes. kernels.cu runs it on
// the GPU, and it also compiles for the host, so that it can be tested without one.

namespace towline::changing {

/// These two move an element a byte at a time, so that it needs no alignment.
TOWLINE_ANYWHERE uint64_t load_bits(const unsigned char* element, uint64_t width) {
  uint64_t bits = 0;
  for (uint64_t byte = 0; byte < width; ++byte) bits |= uint64_t{element[byte]} << (8 * byte);
  return bits;
}

TOWLINE_ANYWHERE void store_bits(unsigned char* element, uint64_t width, uint64_t bits) {
  for (uint64_t byte = 0; byte < width; ++byte) {
    element[byte] = static_cast<unsigned char>(bits >> (8 * byte));
  }
}

struct alignas(16) ComparedWord {
  uint64_t low;
  uint64_t high;
};

// A kernel gets its addresses as integers.
// NOLINTBEGIN(performance-no-int-to-ptr)

/// Returns true if both places hold a whole aligned word, and the words are equal.
TOWLINE_ANYWHERE bool are_equal_words(uint64_t first, uint64_t second, uint64_t room) {
  if (room < sizeof(ComparedWord) || (first | second) % sizeof(ComparedWord) != 0) return false;
  const ComparedWord one = *reinterpret_cast<const ComparedWord*>(first);
  const ComparedWord other = *reinterpret_cast<const ComparedWord*>(second);
  return one.low == other.low && one.high == other.high;
}

/// Does one thread's share of a pass. Each tile goes to one thread, so its changes are in order.
TOWLINE_ANYWHERE void compare_tiles(const ComparedArrays& arrays, uint64_t thread,
                                    uint64_t threads) {
  constexpr uint64_t kTile = ComparedArrays::kTileBytes;
  auto* tiles = reinterpret_cast<uint32_t*>(arrays.tiles);
  auto* found = reinterpret_cast<Change*>(arrays.found);
  for (uint64_t tile = thread; tile * kTile < arrays.size; tile += threads) {
    const uint64_t end = (tile + 1) * kTile < arrays.size ? (tile + 1) * kTile : arrays.size;
    uint32_t next = found != nullptr ? tiles[tile] : 0;
    // The room is bounded, in case the array has been written since the first pass.
    const uint32_t room = found != nullptr ? tiles[tile + 1] : ~0U;
    for (uint64_t at = tile * kTile; at < end && next < room;) {
      if (are_equal_words(arrays.now + at, arrays.before + at, end - at)) {
        at += sizeof(ComparedWord);
        continue;
      }
      auto* old_element = reinterpret_cast<unsigned char*>(arrays.before + at);
      const uint64_t bits =
          load_bits(reinterpret_cast<unsigned char*>(arrays.now + at), arrays.width);
      const uint64_t old_bits = load_bits(old_element, arrays.width);
      if (bits != old_bits && found != nullptr) {
        found[next] = {at, bits - old_bits};
        store_bits(old_element, arrays.width, bits);
      }
      next += bits != old_bits ? 1 : 0;
      at += arrays.width;
    }
    if (found == nullptr) tiles[tile] = next;
    for (; found != nullptr && next < room; ++next) found[next] = {end - arrays.width, 0};
  }
}

TOWLINE_ANYWHERE void add_change(unsigned char* element, uint64_t width, uint64_t difference) {
  store_bits(element, width, load_bits(element, width) + difference);
}

TOWLINE_ANYWHERE void add_listed(const AddedChanges& added, uint64_t thread, uint64_t threads) {
  for (uint64_t index = thread; index < added.count; index += threads) {
    const Change change = reinterpret_cast<const Change*>(added.list)[index];
    add_change(reinterpret_cast<unsigned char*>(change.offset), added.width, change.value);
  }
}

// NOLINTEND(performance-no-int-to-ptr)

}  // namespace towline::changing
