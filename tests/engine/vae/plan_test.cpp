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
  // An overlap of 0.3 of 64 rows: 44 apart, of which 359 pixels are kept in place of 352.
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

}  // namespace
}  // namespace towline::vae
