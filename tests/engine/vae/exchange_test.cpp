// These tests check what the ranks of a decode send each other, on every backend and in a device's
// memory.

#include <towline/engine/vae/exchange.hpp>

#include "support/ranks.hpp"

namespace towline::test {
namespace {

using vae::Range;

class VaeExchanges : public RanksTest {
 protected:
  static constexpr int64_t kChannels = 3;
  static constexpr int64_t kColumns = 1001;
  static constexpr int64_t kHeight = 12;
  /// A border of three rows reaches over the thin bands.
  static constexpr std::array<Range, 4> kBands{{{0, 5}, {5, 2}, {7, 1}, {8, 4}}};

  /// Returns those rows of an image in which every value differs. Rows outside the image are zeros.
  static std::vector<int32_t> pixels(Range rows) {
    std::vector<int32_t> values;
    for (int64_t channel = 0; channel < kChannels; ++channel) {
      for (int64_t row = rows.start; row < rows.end(); ++row) {
        for (int64_t column = 0; column < kColumns; ++column) {
          const int64_t value = 1 + (channel * kHeight + row) * kColumns + column;
          values.push_back(row < 0 || row >= kHeight ? 0 : static_cast<int32_t>(value));
        }
      }
    }
    return values;
  }

  /// Returns a band of the image. On a device, work that is queued on the current stream has yet to
  /// write it.
  TensorSet band(Range rows) {
    const View view = View::contiguous(DType::named("int32"), {kChannels, rows.size, kColumns});
    TensorSet made = TensorSet::allocate(Layout({{"", view}}));
    std::ranges::copy(std::as_bytes(std::span<const int32_t>(pixels(rows))),
                      made.bytes("").begin());
    if (test_device() == nullptr) return made;
    const TensorSet source = made.packed(Location::pinned(*test_device()));
    TensorSet queued = TensorSet::allocate(made.shared_layout(), test_location());
    const std::scoped_lock lock(mutex_);
    sources_.push_back(source);
    const std::shared_ptr<Stream> stream = test_device()->current_stream();
    if (auto* simulated = dynamic_cast<HostStream*>(stream.get())) {
      simulated->launch([] { std::this_thread::sleep_for(5ms); });
    }
    queue_copy(*stream, source, queued);
    return queued;
  }

  TensorSet blank(int64_t rows) { return band({kHeight, rows}); }

  static bool shows(const TensorSet& tensor, Range rows) {
    return std::ranges::equal(on_host(tensor).bytes(""),
                              std::as_bytes(std::span<const int32_t>(pixels(rows))));
  }

  static Layout::Entry part(const TensorSet& tensor, const std::string& name, Range rows) {
    const View& view = tensor.layout().entries()[0].view;
    return {name, view.slice({0, rows.start, 0}, {kChannels, rows.size, kColumns})};
  }

  static TensorSet piece(const TensorSet& tensor, const std::string& name, Range rows) {
    return {std::make_shared<Layout>(std::vector{part(tensor, name, rows)}), tensor.memory()};
  }

 private:
  std::mutex mutex_;
  std::vector<TensorSet> sources_;
};

TEST_P(VaeExchanges, BordersBandsAndPiecesLandInTheirPlaces) {
  on_ranks(kBands.size(), [this](const Group& group) {
    const Range mine = kBands.at(group.rank());
    for (const int64_t depth : {1, 3}) {
      const int64_t edge = std::min(depth, mine.size);
      const vae::HaloRows beyond{blank(depth), blank(depth)};
      int calls = 0;
      vae::swap_borders(group, kBands, {band({mine.start, edge}), band({mine.end() - edge, edge})},
                        beyond, [&] { ++calls; });
      EXPECT_EQ(calls, 1);
      EXPECT_TRUE(shows(beyond.top, {mine.start - depth, depth}));
      EXPECT_TRUE(shows(beyond.bottom, {mine.end(), depth}));
    }

    const TensorSet whole = blank(kHeight);
    vae::gather_bands(group, kBands, band(mine), whole);
    EXPECT_TRUE(shows(whole, {0, kHeight}));

    const TensorSet image = blank(kHeight);
    int64_t row = mine.start;
    const auto next_row = [&]() -> std::optional<TensorSet> {
      if (row == mine.end()) return std::nullopt;
      const Range rows{row++, 1};
      return piece(band(rows), text(rows.start), {0, 1});
    };
    group.gather_as_made(2, next_row, [&] {
      std::vector<Layout::Entry> places;
      places.reserve(kHeight);
      for (int64_t at = 0; at < kHeight; ++at) places.push_back(part(image, text(at), {at, 1}));
      return TensorSet(std::make_shared<Layout>(std::move(places)), image.memory());
    });
    EXPECT_EQ(shows(image, {0, kHeight}), group.rank() == 2);
  });
}

ON_EVERY_BACKEND(VaeExchanges);
ON_DEVICES(VaeExchanges, "shm_simulated", "tcp_simulated", "shm_standin");

}  // namespace
}  // namespace towline::test
