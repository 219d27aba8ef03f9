#include <algorithm>
#include <cmath>
#include <numeric>

#include <towline/common/error.hpp>
#include <towline/engine/vae/plan.hpp>

namespace towline::vae {
namespace {

std::vector<Range> split_evenly(int64_t length, int64_t count) {
  std::vector<Range> parts;
  for (int64_t start = 0; start < length; start = parts.back().end()) {
    parts.push_back({start, length / count + (std::ssize(parts) < length % count ? 1 : 0)});
  }
  return parts;
}

/// Returns a range of `size` at every multiple of `stride`, cut off at `length`.
std::vector<Range> runs(int64_t length, int64_t size, int64_t stride) {
  std::vector<Range> found;
  for (int64_t start = 0; start < length; start += std::min(stride, length)) {
    found.push_back({start, std::min(size, length - start)});
  }
  return found;
}

void check_axis(const TileAxis& axis) {
  if (axis.stride < 1 || axis.stride > axis.size) {
    throw InvalidArgumentError("tiles of ", axis.size, " need a stride from 1 to that, not ",
                               axis.stride);
  }
}

Range widened(Range range, int64_t halo, int64_t length) {
  const int64_t before = std::min(halo, range.start);
  return {range.start - before, before + range.size + std::min(halo, length - range.end())};
}

/// Returns how many blocks go down and how many across.
std::pair<int, int> choose_grid(int64_t height, int64_t width, int ranks) {
  for (int count = ranks; count > 1; --count) {
    int few = 1;
    for (int factor = 2; factor * factor <= count; ++factor) {
      if (count % factor == 0) few = factor;
    }
    const auto grid = height >= width ? std::pair(count / few, few) : std::pair(few, count / few);
    if (grid.first <= height && grid.second <= width) return grid;
  }
  return {1, 1};
}

}  // namespace

Tiling tiling_by_overlap(std::optional<int64_t> size, std::optional<double> overlap,
                         std::optional<int64_t> pixels) {
  TileAxis axis;
  const double part =
      overlap.value_or(1 - static_cast<double>(axis.stride) / static_cast<double>(axis.size));
  if (!(std::abs(part) < 1e6)) throw InvalidArgumentError("tiles cannot overlap by ", part);
  // Both products are truncated, as diffusers truncates them.
  axis.size = size.value_or(axis.size);
  axis.stride = static_cast<int64_t>(static_cast<double>(axis.size) * (1 - part));
  if (pixels && *pixels != 0) {
    axis.blend = static_cast<int64_t>(static_cast<double>(*pixels) * part);
    axis.keep = *pixels - *axis.blend;
  }
  return {axis, axis};
}

std::vector<int> assign_by_cost(const std::vector<int64_t>& costs, int ranks) {
  std::vector<size_t> order(costs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t index) { return costs[index]; });
  std::vector<int64_t> loads(ranks);
  std::vector<int> owners(costs.size());
  for (const size_t index : order) {
    const auto least = std::ranges::min_element(loads);
    owners[index] = static_cast<int>(least - loads.begin());
    *least += costs[index];
  }
  return owners;
}

std::vector<Piece> plan_tiles(int64_t height, int64_t width, const Tiling& tiling, int ranks) {
  const auto& [down, across, trim] = tiling;
  check_axis(down);
  check_axis(across);
  std::vector<Piece> pieces;
  for (const Range rows : runs(height, down.size, down.stride)) {
    for (const Range columns : runs(width, across.size, across.stride)) {
      pieces.push_back({{rows, columns},
                        {{rows.start, std::min(rows.size, down.stride)},
                         {columns.start, std::min(columns.size, across.stride)}}});
    }
  }
  std::vector<int64_t> areas;
  areas.reserve(pieces.size());
  for (const Piece& piece : pieces) areas.push_back(piece.decoded.area());
  for (size_t index = 0; const int owner : assign_by_cost(areas, ranks)) {
    pieces[index++].owner = owner;
  }
  return pieces;
}

std::vector<Range> place_tiles(int64_t length, int64_t scale, const TileAxis& axis, bool trim) {
  check_axis(axis);
  const int64_t pixels = length * scale;
  const int64_t keep = axis.pixels_kept(scale);
  std::vector<Range> places;
  int64_t filled = 0;
  for (const Range tile : runs(length, axis.size, axis.stride)) {
    int64_t kept = std::clamp<int64_t>(keep, 0, tile.size * scale);
    if (trim) kept = std::min(kept, pixels - filled);
    places.push_back({filled, kept});
    filled += kept;
  }
  if (filled != pixels) {
    throw InvalidArgumentError("these tiles would make ", filled, " pixels where the image has ",
                               pixels, ": they lie ", axis.stride * scale, " pixels apart, but ",
                               keep, " of each are kept (choose an overlap of a whole number of ",
                               "latent rows)");
  }
  return places;
}

std::vector<Piece> plan_patches(int64_t height, int64_t width, const Patching& patching,
                                int ranks) {
  if (patching.halo.value_or(0) < 0) throw InvalidArgumentError("a halo cannot be negative");
  const auto [down, across] = choose_grid(height, width, ranks);
  std::vector<Piece> pieces;
  for (const Range rows : split_evenly(height, down)) {
    for (const Range columns : split_evenly(width, across)) {
      const int64_t halo = patching.halo.value_or(
          std::max(patching.tile_overlap, std::min(rows.size, columns.size)) / 2);
      pieces.push_back({{widened(rows, halo, height), widened(columns, halo, width)},
                        {rows, columns},
                        static_cast<int>(pieces.size())});
    }
  }
  return pieces;
}

std::vector<Range> plan_bands(int64_t height, int ranks) {
  return split_evenly(height, std::clamp<int64_t>(height / 2, 1, ranks));
}

DecodePlan plan_decode(const DecodeRequest& request, const std::vector<int64_t>& shape,
                       DecodeMode wanted, std::optional<int64_t> halo) {
  using enum DecodeMode;
  if (!request.tiled_by.empty() && wanted == kTile) {
    throw InvalidArgumentError("a ", request.tiled_by, " stitches its tiles itself, on every ",
                               "rank: with its tiling enabled, do not use mode 'tile'");
  }
  std::string obstacle = request.obstacle;
  if (obstacle.empty()) {
    // A latent with too few dimensions is left for the decode to refuse, on every rank.
    const int64_t height = shape.size() > 1 ? shape.end()[-2] : 1;
    const int64_t width = shape.size() > 1 ? shape.back() : 1;
    const auto& [down, across, trim] = request.tiling;
    const bool exceeds_tile = height > down.size || width > across.size;
    const bool may_tile = wanted == kTile || (wanted == kAuto && request.tiling_enabled);
    if (request.must_tile || (may_tile && exceeds_tile)) {
      return {.mode = kTile, .in_tiles = true, .tiling = request.tiling};
    }
    if (wanted == kTile) return {.mode = kTile, .tiling = {{height, height}, {width, width}}};
    const int64_t overlap = std::max(down.size - down.stride, across.size - across.stride);
    if (wanted == kPatch) return {.mode = kPatch, .patching = {halo, overlap}};
    if (shape.size() > 3) return {kExact};
    obstacle = text("only images and videos are split by rows, and this has ", shape.size(),
                    " dimensions");
  }
  if (wanted == kAuto) return {kLocal, std::move(obstacle)};
  throw InvalidArgumentError("cannot decode in mode '",
                             kDecodeModeNames.at(static_cast<size_t>(wanted)), "': ", obstacle,
                             "; 'auto' would decode locally");
}

}  // namespace towline::vae
