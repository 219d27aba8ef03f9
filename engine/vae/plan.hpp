#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

// These functions decide which rank decodes which part of a latent. Every rank works out the same
// plan from the latent's size.

namespace towline::vae {

/// A range of consecutive rows or columns.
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
  /// The core is the part of the image that this piece supplies. Cores do not overlap, and together
  /// they cover the latent.
  Box core;
  int owner = 0;
};

/// Describes how tiles follow one another along one axis, down or across.
struct TileAxis {
  /// The size and the stride count the latent's rows or columns.
  int64_t size = 64;
  int64_t stride = 48;
  /// `blend` is how many pixels of a tile are blended into the one before, and by default is the
  /// overlap. `keep` is how many are kept, and by default is the stride.
  std::optional<int64_t> blend = {};
  std::optional<int64_t> keep = {};

  int64_t pixels_blended(int64_t scale) const { return blend.value_or((size - stride) * scale); }
  int64_t pixels_kept(int64_t scale) const { return keep.value_or(stride * scale); }
};

struct Tiling {
  TileAxis rows;
  TileAxis columns;
  /// If true, pixels beyond the image's size are cut off. If false, they are an error.
  bool trim = false;
};

/// Returns the square tiles of diffusers' `AutoencoderKL`. They are `size` wide in the latent and
/// `pixels` wide in the image, and overlap by the fraction `overlap`. A missing setting takes
/// TileAxis's default. Throws InvalidArgumentError for an overlap that is NaN or absurdly large.
Tiling tiling_by_overlap(std::optional<int64_t> size, std::optional<double> overlap,
                         std::optional<int64_t> pixels);

/// Returns a rank for each piece of work. The costliest are assigned first, each to the rank with
/// the least work so far.
std::vector<int> assign_by_cost(const std::vector<int64_t>& costs, int ranks);

/// Returns the tiles, row by row. They are assigned by area, so rank 0 has the first tile. Throws
/// InvalidArgumentError for a stride that is below 1 or would leave gaps.
std::vector<Piece> plan_tiles(int64_t height, int64_t width, const Tiling& tiling, int ranks);

/// Returns the place in the image of each tile along one axis of the latent. Throws
/// InvalidArgumentError unless the tiles fill `length * scale` pixels.
std::vector<Range> place_tiles(int64_t length, int64_t scale, const TileAxis& axis, bool trim);

struct Patching {
  /// The halo is how much of the latent around its block a rank also decodes. By default it is the
  /// larger of half `tile_overlap` and half the block's shorter side.
  std::optional<int64_t> halo = {};
  int64_t tile_overlap = 16;
};

/// Returns a block for each rank in the most nearly square grid, with more blocks along the longer
/// side. The last ranks get none if the latent is too small for that grid.
std::vector<Piece> plan_patches(int64_t height, int64_t width, const Patching& patching, int ranks);

/// Returns nearly equal bands of rows. Where the latent allows, each has at least two rows, so that
/// they are never mistaken for a dimension to broadcast. There may therefore be fewer bands than
/// `ranks`, but there is always one.
std::vector<Range> plan_bands(int64_t height, int ranks);

/// How ranks share a decode. docs/vae.md describes the modes. Only a request can be `kAuto`, and
/// only a plan can be `kLocal`.
enum class DecodeMode : uint8_t { kAuto, kExact, kTile, kPatch, kLocal };
inline constexpr std::array kDecodeModeNames{"auto", "exact", "tile", "patch", "local"};

/// One call of a VAE's decode: what the VAE would do alone, and how the user wants it shared.
struct DecodeRequest {
  Tiling tiling;
  /// True if the VAE would tile a latent that exceeds one tile.
  bool tiling_enabled = false;
  /// True if the caller asked for tiles, however small the latent is.
  bool must_tile = false;
  /// The name of the VAE's type if the VAE cuts and stitches tiles itself, so that this latent may
  /// be one of them. Otherwise it is empty.
  std::string tiled_by = {};
  /// The reason why no mode can share this decode, or empty if there is none.
  std::string obstacle = {};
};

/// The mode that applies to a request, and the arguments of that mode's function in decode.hpp.
struct DecodePlan {
  DecodeMode mode = DecodeMode::kLocal;
  /// For `kLocal`, the reason why the decode is not shared.
  std::string reason = {};
  /// True if the VAE's own tiles are used. In `kTile` it is false when the latent fits in one tile,
  /// and is decoded whole.
  bool in_tiles = false;
  Tiling tiling = {};
  Patching patching = {};
};

/// Chooses the mode for a latent of `shape`, given the `wanted` mode and a `halo` for patches.
/// Throws InvalidArgumentError if the wanted mode cannot be used.
DecodePlan plan_decode(const DecodeRequest& request, const std::vector<int64_t>& shape,
                       DecodeMode wanted, std::optional<int64_t> halo);

}  // namespace towline::vae
