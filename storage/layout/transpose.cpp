#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <array>
#include <cstring>

#include <towline/storage/layout/transpose.hpp>

namespace towline {
namespace {

/// Two dimensions of a copy. In a transpose, the source is contiguous along a row, and the
/// destination along a column.
struct Plane {
  uint64_t size;
  StridedCopy::CopyAxis rows;
  StridedCopy::CopyAxis columns;
};

using CopyPlane = void (*)(std::byte* to, const std::byte* from, Plane plane);

/// Copies a plane of any strides. `kSize` is the size of a piece, or 0 if that is known only at run
/// time.
template <uint64_t kSize>
void copy_by_pieces(std::byte* to, const std::byte* from, Plane plane) {
  constexpr uint64_t kTilePieces = 1024;
  constexpr uint64_t kMostOuterSteps = 64;
  const uint64_t size = kSize == 0 ? plane.size : kSize;
  const bool along_rows = plane.columns.count > plane.rows.count;
  const StridedCopy::CopyAxis inner = along_rows ? plane.columns : plane.rows;
  const StridedCopy::CopyAxis outer = along_rows ? plane.rows : plane.columns;
  const uint64_t height = std::min(outer.count, kMostOuterSteps);
  const uint64_t width = kTilePieces / height;
  for (uint64_t top = 0; top < outer.count; top += height) {
    for (uint64_t left = 0; left < inner.count; left += width) {
      const uint64_t count = std::min(width, inner.count - left);
      for (uint64_t line = top; line < std::min(top + height, outer.count); ++line) {
        std::byte* const out = to + line * outer.destination + left * inner.destination;
        const std::byte* const in = from + line * outer.source + left * inner.source;
#pragma GCC unroll 4
        for (uint64_t step = 0; step < count; ++step) {
          std::memmove(out + step * inner.destination, in + step * inner.source, size);
        }
      }
    }
  }
}

#ifdef __SSE2__
// NOLINTBEGIN(portability-simd-intrinsics)

struct SseVector {
  __m128i bits;
};

template <uint64_t kSize>
std::pair<SseVector, SseVector> interleave(__m128i first, __m128i second) {
  if constexpr (kSize == 1) {
    return {{_mm_unpacklo_epi8(first, second)}, {_mm_unpackhi_epi8(first, second)}};
  } else if constexpr (kSize == 2) {
    return {{_mm_unpacklo_epi16(first, second)}, {_mm_unpackhi_epi16(first, second)}};
  } else if constexpr (kSize == 4) {
    return {{_mm_unpacklo_epi32(first, second)}, {_mm_unpackhi_epi32(first, second)}};
  } else {
    return {{_mm_unpacklo_epi64(first, second)}, {_mm_unpackhi_epi64(first, second)}};
  }
}

/// Transposes a square whose rows are one vector each.
template <uint64_t kSize>
[[gnu::always_inline]] inline void transpose_square(std::byte* to, uint64_t to_pitch,
                                                    const std::byte* from, uint64_t from_pitch) {
  constexpr uint64_t kSide = sizeof(SseVector) / kSize;
  std::array<SseVector, kSide> rows;
#pragma GCC unroll 16
  for (uint64_t row = 0; row < kSide; ++row) {
    rows[row].bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + row * from_pitch));
  }
#pragma GCC unroll 4
  for (uint64_t round = 1; round < kSide; round *= 2) {
    std::array<SseVector, kSide> mixed;
#pragma GCC unroll 8
    for (uint64_t row = 0; row < kSide / 2; ++row) {
      const auto [low, high] = interleave<kSize>(rows[row].bits, rows[row + kSide / 2].bits);
      mixed[2 * row] = low;
      mixed[2 * row + 1] = high;
    }
#pragma GCC unroll 16
    for (uint64_t row = 0; row < kSide; ++row) rows[row] = mixed[row];
  }
#pragma GCC unroll 16
  for (uint64_t row = 0; row < kSide; ++row) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + row * to_pitch), rows[row].bits);
  }
}

// NOLINTEND(portability-simd-intrinsics)

/// Transposes a plane that is at least one square wide and high. At its edges, the squares overlap.
template <uint64_t kSize>
void transpose_by_squares(std::byte* to, const std::byte* from, Plane plane) {
  constexpr uint64_t kSide = sizeof(SseVector) / kSize;
  constexpr uint64_t kTileRows = std::min<uint64_t>(256 / kSize, 128);
  constexpr uint64_t kRowBytes = 128;
  constexpr uint64_t kTileColumns = kRowBytes / kSize;
  const uint64_t rows = plane.rows.count;
  const uint64_t columns = plane.columns.count;
  const uint64_t to_pitch = plane.columns.destination;
  // Rows that lie a power of two apart would evict each other from the cache before their lines had
  // been used up, so a tile's rows are first gathered in a buffer.
  const bool gathers = columns >= kTileColumns && rows > 2 * kSide;
  alignas(64) std::array<std::byte, kTileRows * kRowBytes> tile;
  for (uint64_t next_top = 0; next_top < rows; next_top += kTileRows) {
    const uint64_t top = std::min(next_top, rows - kSide);
    const uint64_t height = std::min(kTileRows, rows - top);
    const uint64_t width = std::min(kTileColumns, columns);
    for (uint64_t next_left = 0; next_left < columns; next_left += width) {
      const uint64_t left = std::min(next_left, columns - width);
      const std::byte* in = from + top * plane.rows.source + left * kSize;
      uint64_t pitch = plane.rows.source;
      if (gathers) {
        for (uint64_t row = 0; row < height; ++row) {
          std::memcpy(&tile[row * kRowBytes], in + row * pitch, kRowBytes);
        }
        in = tile.data();
        pitch = kRowBytes;
      }
      std::byte* const out = to + left * to_pitch + top * kSize;
      for (uint64_t next_column = next_left - left; next_column < width; next_column += kSide) {
        const uint64_t column = std::min(next_column, width - kSide);
        for (uint64_t next_row = 0; next_row < height; next_row += kSide) {
          const uint64_t row = std::min(next_row, height - kSide);
          transpose_square<kSize>(out + column * to_pitch + row * kSize, to_pitch,
                                  in + row * pitch + column * kSize, pitch);
        }
      }
    }
  }
}
#endif

template <uint64_t kSize>
CopyPlane loop_of_size([[maybe_unused]] const Plane& plane) {
#ifdef __SSE2__
  if (plane.rows.destination == kSize && plane.columns.source == kSize &&
      std::min(plane.rows.count, plane.columns.count) * kSize >= sizeof(SseVector)) {
    return transpose_by_squares<kSize>;
  }
#endif
  return copy_by_pieces<kSize>;
}

CopyPlane loop_for(const Plane& plane) {
  switch (plane.size) {
    case 1:
      return loop_of_size<1>(plane);
    case 2:
      return loop_of_size<2>(plane);
    case 4:
      return loop_of_size<4>(plane);
    case 8:
      return loop_of_size<8>(plane);
    case 16:
      return copy_by_pieces<16>;
    default:
      return copy_by_pieces<0>;
  }
}

/// Removes the innermost axis of each side from `axes`, and returns them as a plane. If that plane
/// is too small to be worth a call, its second axis is the longest one instead.
Plane take_plane(uint64_t size, StridedCopy::Axes& axes) {
  constexpr uint64_t kLeastPieces = 32;
  Plane plane{size, axes.front(), {}};
  axes.erase(axes.begin());
  auto second = axes.end();
  uint64_t least = plane.rows.source;
  for (auto axis = axes.begin(); axis != axes.end(); ++axis) {
    if (axis->source == 0 || axis->source >= least) continue;
    second = axis;
    least = axis->source;
  }
  if (plane.rows.count * (second == axes.end() ? 1 : second->count) < kLeastPieces) {
    second = std::max_element(axes.begin(), axes.end(),
                              [](const auto& a, const auto& b) { return a.count < b.count; });
  }
  if (second != axes.end()) {
    plane.columns = *second;
    axes.erase(second);
  }
  return plane;
}

void copy_planes(std::byte* to, const std::byte* from, CopyPlane loop, const Plane& plane,
                 std::span<const StridedCopy::CopyAxis> outer) {
  if (outer.empty()) {
    loop(to, from, plane);
    return;
  }
  for (uint64_t step = 0; step < outer.back().count; ++step) {
    copy_planes(to + step * outer.back().destination, from + step * outer.back().source, loop,
                plane, outer.first(outer.size() - 1));
  }
}

}  // namespace

void copy_strided(const StridedCopy& copy, const Memory& source, const Memory& destination) {
  if (copy.axes.empty()) {
    Plan piece;
    copy.add_to(piece);
    Plan::Cursor cursor(piece);
    copy_pieces(cursor, source, destination);
    return;
  }
  const std::span from = Memory::Locator(source).at(copy.source);
  const std::span to = Memory::Locator(destination).at(copy.destination);
  const bool is_source_whole = copy.region(Plan::Side::kSource).size <= from.size();
  if (is_source_whole && copy.region(Plan::Side::kDestination).size <= to.size()) {
    StridedCopy::Axes outer = copy.axes;
    const Plane plane = take_plane(copy.size, outer);
    copy_planes(to.data(), from.data(), loop_for(plane), plane, {outer.data(), outer.size()});
    return;
  }
  // One side crosses from a span to the next, so the copy is halved until its parts do not.
  const auto side = is_source_whole ? Plan::Side::kDestination : Plan::Side::kSource;
  const auto widest = std::max_element(
      copy.axes.begin(), copy.axes.end(),
      [side](const auto& a, const auto& b) { return a.stride(side) < b.stride(side); });
  const size_t axis = widest - copy.axes.begin();
  const uint64_t half = widest->count / 2;
  copy_strided(copy.slice(axis, 0, half), source, destination);
  copy_strided(copy.slice(axis, half, widest->count - half), source, destination);
}

}  // namespace towline
