#include <towline/engine/vae/exchange.hpp>

namespace towline::vae {
namespace {

const View& lone_view(const TensorSet& tensor) {
  const auto& entries = tensor.layout().entries();
  if (entries.size() != 1 || entries[0].view.shape.size() < 2) {
    throw InvalidArgumentError("a band is one tensor, of rows and columns");
  }
  return entries[0].view;
}

int64_t count_rows(const TensorSet& tensor) { return lone_view(tensor).shape.end()[-2]; }

/// Returns the image's `rows` as a view of `tensor`, whose first row is the image's row `first`.
TensorSet rows_of(const TensorSet& tensor, int64_t first, Range rows) {
  const View& view = lone_view(tensor);
  Dims origin(view.shape.size());
  Dims shape = view.shape;
  origin.end()[-2] = rows.start - first;
  shape.end()[-2] = rows.size;
  std::vector<Layout::Entry> part{{"", view.slice(origin, std::move(shape))}};
  return {std::make_shared<Layout>(std::move(part)), tensor.memory()};
}

/// Returns the rows of `band` that are within `depth` of `other`. If there are none, the result's
/// size is not positive.
Range rows_near(Range band, Range other, int64_t depth) {
  const int64_t start = std::max(band.start, other.start - depth);
  return {start, std::min(band.end(), other.end() + depth) - start};
}

}  // namespace

void swap_borders(const Group& group, std::span<const Range> bands, const HaloRows& own,
                  const HaloRows& beyond, const std::function<void()>& meanwhile) {
  const Range mine = bands[group.rank()];
  const int64_t depth = count_rows(beyond.top);
  std::map<int, TensorSet> send;
  std::map<int, TensorSet> receive;
  for (int other = 0; other < group.size(); ++other) {
    const Range given = rows_near(mine, bands[other], depth);
    const Range taken = rows_near(bands[other], mine, depth);
    if (other == group.rank() || given.size <= 0) continue;
    if (other < group.rank()) {
      send[other] = rows_of(own.top, mine.start, given);
      receive[other] = rows_of(beyond.top, mine.start - depth, taken);
    } else {
      send[other] = rows_of(own.bottom, mine.end() - count_rows(own.bottom), given);
      receive[other] = rows_of(beyond.bottom, mine.end(), taken);
    }
  }
  group.exchange(send, receive, meanwhile);
}

void gather_bands(const Group& group, std::span<const Range> bands, const TensorSet& mine,
                  const TensorSet& whole) {
  std::vector<TensorSet> places;
  for (const Range band : bands) places.push_back(rows_of(whole, 0, band));
  group.all_gather(mine, std::move(places));
}

}  // namespace towline::vae
