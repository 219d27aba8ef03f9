#include <cmath>

#include <towline/engine/vae/plan.hpp>

#include "support/expect.hpp"

namespace towline::vae {
namespace {

using ::testing::ElementsAre;

void expect_cores_cover(const std::vector<Piece>& pieces, int64_t height, int64_t width) {
  std::vector<int> covered(height * width);
  for (const auto& [decoded, core, owner] : pieces) {
    for (const auto& [outer, inner, length] : {std::tuple(decoded.rows, core.rows, height),
                                               std::tuple(decoded.columns, core.columns, width)}) {
      ASSERT_TRUE(0 <= outer.start && outer.start <= inner.start && inner.start < inner.end() &&
                  inner.end() <= outer.end() && outer.end() <= length);
    }
    for (int64_t row = core.rows.start; row < core.rows.end(); ++row) {
      for (int64_t column = core.columns.start; column < core.columns.end(); ++column) {
        ++covered[row * width + column];
      }
    }
  }
  EXPECT_EQ(covered, std::vector(covered.size(), 1)) << height << 'x' << width;
  EXPECT_EQ(pieces.front().owner, 0);
}

TEST(VaePlans, CoverEverySizeOnceOnAnyNumberOfRanks) {
  for (const int64_t height : {1, 2, 3, 7, 12, 25}) {
    for (const int64_t width : {1, 5, 13}) {
      for (int ranks = 1; ranks <= 9; ++ranks) {
        expect_cores_cover(plan_tiles(height, width, {{8, 6}, {4, 4}}, ranks), height, width);
        expect_cores_cover(plan_patches(height, width, {}, ranks), height, width);
        std::vector<Piece> bands;
        for (const Range rows : plan_bands(height, ranks)) {
          EXPECT_GE(rows.size, std::min<int64_t>(height, 2));
          bands.push_back({{rows, {0, width}}, {rows, {0, width}}});
        }
        EXPECT_LE(bands.size(), ranks);
        expect_cores_cover(bands, height, width);
      }
    }
  }
}

TEST(VaePlans, TilesAreDealtByCost) {
  // Dealt in turn, these four would make loads of 7,168 and 1,792.
  std::array<int64_t, 2> loads{};
  for (const Piece& tile : plan_tiles(96, 64, {}, 2)) loads.at(tile.owner) += tile.decoded.area();
  EXPECT_THAT(loads, ElementsAre(4'864, 4'096));
}

TEST(VaePlans, TilesFillTheImageOrAreRefused) {
  EXPECT_THAT(place_tiles(100, 8, {}, false),
              ElementsAre(Range{0, 384}, Range{384, 384}, Range{768, 32}));
  // With an overlap of 0.3, tiles of 64 rows are 44 apart, and each keeps 359 pixels instead of
  // 352.
  const TileAxis uneven{64, 44, 153, 359};
  EXPECT_ERROR(place_tiles(100, 8, uneven, false), InvalidArgumentError,
               "814 pixels where the image has 800");
  EXPECT_EQ(place_tiles(100, 8, uneven, true).back(), (Range{718, 82}));
  EXPECT_ERROR(plan_tiles(9, 9, {{8, 0}, {}}, 2), InvalidArgumentError, "a stride from 1");
  EXPECT_ERROR(plan_tiles(9, 9, {{}, {8, 9}}, 2), InvalidArgumentError, "not 9");
}

TEST(VaePlans, PatchesFormTheSquarestGridWithAHalo) {
  EXPECT_EQ(plan_patches(64, 64, {}, 2)[1].decoded, (Box{{16, 48}, {0, 64}}));
  EXPECT_EQ(plan_patches(64, 64, {}, 4)[3].decoded, (Box{{16, 48}, {16, 48}}));
  EXPECT_EQ(plan_patches(20, 30, {}, 6)[4].decoded, (Box{{2, 18}, {2, 26}}));
  EXPECT_EQ(plan_patches(20, 30, {.halo = 1}, 6)[4].decoded, (Box{{9, 11}, {9, 12}}));
  EXPECT_EQ(plan_patches(1, 2, {}, 4).size(), 2);
  EXPECT_ERROR(plan_patches(8, 8, {.halo = -1}, 2), InvalidArgumentError, "negative");
}

TEST(VaePlans, DiffusersSettingsBecomeTiles) {
  const auto fields = [](const TileAxis& axis) {
    return std::tuple(axis.size, axis.stride, axis.blend.value_or(-1), axis.keep.value_or(-1));
  };
  EXPECT_EQ(fields(tiling_by_overlap({}, {}, {}).rows), std::tuple(64, 48, -1, -1));
  EXPECT_EQ(fields(tiling_by_overlap(32, {}, 0).rows), std::tuple(32, 24, -1, -1));
  EXPECT_EQ(fields(tiling_by_overlap(64, 0.3, 512).columns), std::tuple(64, 44, 153, 359));
  EXPECT_ERROR(tiling_by_overlap(64, std::nan(""), 512), InvalidArgumentError, "cannot overlap");
}

/// Plans the decode of a latent of `height` rows and 8 columns.
DecodePlan plan_for(const DecodeRequest& request, DecodeMode wanted, int64_t height) {
  return plan_decode(request, {1, 4, height, 8}, wanted, 3);
}

TEST(VaePlans, TheModeFollowsFromTheVaeAndTheLatent) {
  using enum DecodeMode;
  const Tiling tiling{{8, 6}, {8, 4}};
  EXPECT_EQ(plan_for({tiling}, kAuto, 9).mode, kExact);
  EXPECT_EQ(plan_for({.tiling = tiling, .tiling_enabled = true}, kAuto, 8).mode, kExact);
  EXPECT_TRUE(plan_for({.tiling = tiling, .tiling_enabled = true}, kAuto, 9).in_tiles);
  EXPECT_EQ(plan_for({.tiling = tiling, .tiling_enabled = true}, kExact, 9).mode, kExact);
  EXPECT_TRUE(plan_for({.tiling = tiling, .must_tile = true}, kPatch, 8).in_tiles);
  EXPECT_TRUE(plan_for({tiling}, kTile, 9).in_tiles);

  const DecodePlan whole = plan_for({tiling}, kTile, 8);
  EXPECT_EQ(std::pair(whole.mode, whole.in_tiles), std::pair(kTile, false));
  EXPECT_EQ(plan_tiles(8, 8, whole.tiling, 2).size(), 1);
  const DecodePlan patches = plan_for({tiling}, kPatch, 9);
  EXPECT_EQ(patches.mode, kPatch);
  EXPECT_EQ(patches.patching.halo, 3);
  EXPECT_EQ(patches.patching.tile_overlap, 4);
}

TEST(VaePlans, AnObstacleMakesAutoLocalAndOtherModesFail) {
  using enum DecodeMode;
  const DecodeRequest blocked{.tiling = {}, .must_tile = true, .obstacle = "a mask"};
  EXPECT_EQ(plan_for(blocked, kAuto, 8).mode, kLocal);
  EXPECT_ERROR(plan_for(blocked, kPatch, 8), InvalidArgumentError, "in mode 'patch': a mask");
  EXPECT_EQ(plan_decode({}, {1, 8, 8}, kAuto, {}).mode, kLocal);
  EXPECT_ERROR(plan_for({.tiling = {}, .tiled_by = "Tiny"}, kTile, 8), InvalidArgumentError,
               "a Tiny stitches its tiles itself");
}

}  // namespace
}  // namespace towline::vae
