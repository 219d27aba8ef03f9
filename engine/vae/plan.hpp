#pragma once

#include <cstdint>
#include <optional>
#include <vector>

// Who decodes which part of a latent. Every rank works out the same plan from the latent's size.

namespace towline::vae {

/// Consecutive rows or columns.
struct Range {
  int64_t start = 0;
  int64_t size = 0;

  int64_t end() const { return start + size; }
  Range times(int64_t scale) const { return {start * scale, size * scale}; }
  bool operator==(const Range&) const = default;
};

struct Box {
  Range rows;
  Range columns;

  int64_t area() const { return rows.size * columns.size; }
  bool operator==(const Box&) const = default;
};

/// One call of the decoder, in the latent's rows and columns.
struct Piece {
  Box decoded;
  /// The part of the image that comes from it. Cores do not overlap, and cover the latent.
  Box core;
  int owner = 0;
};

/// How tiles follow one another, down or across.
struct TileAxis {
  /// In the latent.
  int64_t size = 64;
  int64_t stride = 48;
  /// In pixels: how far a tile is blended into the one before, and how much of it is kept. By
  /// default, the overlap and the stride.
  std::optional<int64_t> blend = {};
  std::optional<int64_t> keep = {};

  int64_t pixels_blended(int64_t scale) const { return blend.value_or((size - stride) * scale); }
  int64_t pixels_kept(int64_t scale) const { return keep.value_or(stride * scale); }
};

struct Tiling {
  TileAxis rows;
  TileAxis columns;
  /// Whether pixels beyond the image's size are cut off. Otherwise they are an error.
  bool trim = false;
};

/// Row by row. The largest go out first, each to the rank with the least so far, so rank 0 has the
/// first. Throws InvalidArgumentError for a stride that would leave gaps or get nowhere.
std::vector<Piece> plan_tiles(int64_t height, int64_t width, const Tiling& tiling, int ranks);

/// Where in the image each tile along an axis of the latent goes. Throws InvalidArgumentError
/// unless they fill `length * scale` pixels.
std::vector<Range> place_tiles(int64_t length, int64_t scale, const TileAxis& axis, bool trim);

struct Patching {
  /// How much of the latent around its block a rank also decodes. By default, the larger of half
  /// `tile_overlap` and half the block's shorter side.
  std::optional<int64_t> halo = {};
  int64_t tile_overlap = 16;
};

/// A block for each rank in the most nearly square grid, with more blocks along the longer side.
/// The last ranks get none if the latent is too small for that grid.
std::vector<Piece> plan_patches(int64_t height, int64_t width, const Patching& patching, int ranks);

/// Nearly equal runs of rows, of at least two each so that a band's rows are never taken for a
/// dimension to broadcast. There are fewer than `ranks` if need be, and always one.
std::vector<Range> plan_bands(int64_t height, int ranks);

}  // namespace towline::vae
