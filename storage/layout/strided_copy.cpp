#include <algorithm>
#include <tuple>

#include <towline/common/units.hpp>
#include <towline/storage/layout/strided_copy.hpp>

namespace towline {
namespace {

using Axes = StridedCopy::Axes;
using CopyAxis = StridedCopy::CopyAxis;

/// From this size on, a piece is worth moving by itself in any order.
constexpr uint64_t kLeastCoarsePiece = kKiB;
constexpr uint64_t kCacheLine = 64;
/// A run of this many pieces is small beside the bytes that it stands for.
constexpr uint64_t kLongRun = 256;

/// Sorts the axes, drops those of one step, and fuses those that step as one on both sides.
StridedCopy simplified(StridedCopy copy) {
  Axes given = std::exchange(copy.axes, {});
  std::sort(given.begin(), given.end(), [](const CopyAxis& first, const CopyAxis& second) {
    return std::tie(first.destination, first.source) < std::tie(second.destination, second.source);
  });
  for (const CopyAxis& axis : given) {
    if (axis.count == 1) continue;
    const CopyAxis inner = copy.axes.empty() ? CopyAxis{copy.size, 1, 1} : copy.axes.back();
    if (axis.source == inner.count * inner.source &&
        axis.destination == inner.count * inner.destination) {
      (copy.axes.empty() ? copy.size : copy.axes.back().count) *= axis.count;
    } else {
      copy.axes.push_back(axis);
    }
  }
  return copy;
}

Axes sorted_for(Plan::Side side, Axes axes) {
  std::sort(axes.begin(), axes.end(), [side](const CopyAxis& first, const CopyAxis& second) {
    return first.stride(side) < second.stride(side);
  });
  return axes;
}

/// Returns the index of the first axis for which `measure` is greatest.
template <class Measure>
size_t index_of_greatest(const Axes& axes, const Measure& measure) {
  const std::span all(axes.data(), axes.size());
  return std::ranges::max_element(all, {}, measure) - all.begin();
}

void add_repeated(Plan& plan, Run run, std::span<const CopyAxis> outer) {
  if (outer.empty()) {
    plan.add(run);
    return;
  }
  for (uint64_t step = 0; step < outer.back().count; ++step) {
    add_repeated(plan, run, outer.first(outer.size() - 1));
    run.source += outer.back().source;
    run.destination += outer.back().destination;
  }
}

/// Adds runs along the first of `axes`, which are the copy's in any order.
void add_runs(Plan& plan, const StridedCopy& copy, const Axes& axes) {
  const auto [count, source, destination] = axes.front();
  plan.reserve(copy.pieces() / count);
  add_repeated(plan, {copy.source, copy.destination, copy.size, count, source, destination},
               std::span(axes.data(), axes.size()).subspan(1));
}

/// True if `runs[index]` equals `run` shifted by `source` and `destination` bytes on the two sides.
bool is_moved(std::span<const Run> runs, size_t index, Run run, uint64_t source,
              uint64_t destination) {
  run.source += source;
  run.destination += destination;
  return index < runs.size() && runs[index] == run;
}

/// Returns the strided copy that begins with the first of `runs`, and how many of the runs it
/// covers.
std::pair<StridedCopy, size_t> first_copy(std::span<const Run> runs) {
  const Run& first = runs.front();
  StridedCopy copy{first.source, first.destination, first.size};
  copy.axes.push_back({first.count, first.source_stride, first.destination_stride});
  size_t taken = 1;
  while (taken < runs.size() && runs[taken].source >= first.source &&
         runs[taken].destination > first.destination) {
    const CopyAxis inner = copy.axes.back();
    CopyAxis outer{1, runs[taken].source - first.source,
                   runs[taken].destination - first.destination};
    const auto repeats_again = [&] {
      const size_t start = outer.count * taken;
      const uint64_t source = outer.count * outer.source;
      const uint64_t destination = outer.count * outer.destination;
      for (size_t index = 0; index < taken; ++index) {
        if (!is_moved(runs, start + index, runs[index], source, destination)) return false;
      }
      // Runs that go on along the inner axis begin a larger copy, which must not be cut short.
      return taken == 1 ||
             !is_moved(runs, start + taken, first, source + inner.count * inner.source,
                       destination + inner.count * inner.destination);
    };
    while (repeats_again()) ++outer.count;
    if (outer.count == 1) break;
    copy.axes.push_back(outer);
    taken *= outer.count;
  }
  return {simplified(std::move(copy)), taken};
}

/// Extends `copy` to cover `next` and returns true, if `next` continues it as the parts of a split
/// copy do.
bool absorb(StridedCopy& copy, const StridedCopy& next) {
  if (next.size != copy.size || next.source < copy.source || next.destination <= copy.destination) {
    return false;
  }
  const CopyAxis step{2, next.source - copy.source, next.destination - copy.destination};
  for (size_t index = 0; index < copy.axes.size(); ++index) {
    const auto [count, source, destination] = copy.axes[index];
    if (step.source != count * source || step.destination != count * destination) continue;
    const uint64_t more = next.pieces() / (copy.pieces() / count);
    if (more == 0) continue;
    if (const StridedCopy like = copy.slice(index, count, more);
        like.size == next.size && like.axes == next.axes) {
      copy = copy.slice(index, 0, count + more);
      return true;
    }
  }
  const bool is_beside = step.source == copy.size || step.destination == copy.size;
  if (!is_beside || next.axes != copy.axes) return false;
  copy.axes.push_back(step);
  copy = simplified(std::move(copy));
  return true;
}

}  // namespace

StridedCopy StridedCopy::between(const View& from, const View& to) {
  const uint64_t element = to.dtype.size();
  StridedCopy copy{from.offset, to.offset, element};
  for (size_t dim = 0; dim < to.shape.size(); ++dim) {
    if (to.strides[dim] == 0) continue;
    copy.axes.push_back({static_cast<uint64_t>(to.shape[dim]), from.strides[dim] * element,
                         to.strides[dim] * element});
  }
  return simplified(std::move(copy));
}

uint64_t StridedCopy::pieces() const {
  uint64_t count = 1;
  for (const CopyAxis& axis : axes) count *= axis.count;
  return count;
}

Region StridedCopy::region(Plan::Side side) const {
  Region bytes{side == Plan::Side::kSource ? source : destination, size};
  for (const CopyAxis& axis : axes) bytes.size += (axis.count - 1) * axis.stride(side);
  return bytes;
}

uint64_t StridedCopy::contiguous_bytes(Plan::Side side) const {
  uint64_t length = size;
  for (const CopyAxis& axis : sorted_for(side, axes)) {
    if (axis.stride(side) == length) length *= axis.count;
  }
  return length;
}

bool StridedCopy::transposes() const {
  const auto is_inner_at_source = [&](const CopyAxis& axis) {
    return axis.source != 0 && axis.source < axes.front().source;
  };
  return size < kLeastCoarsePiece && std::any_of(axes.begin(), axes.end(), is_inner_at_source);
}

bool StridedCopy::is_fine_grained() const {
  return (size <= kCacheLine && !axes.empty()) || transposes();
}

StridedCopy StridedCopy::slice(size_t axis, uint64_t first, uint64_t count) const {
  StridedCopy part = *this;
  part.source += first * axes[axis].source;
  part.destination += first * axes[axis].destination;
  part.axes[axis].count = count;
  return simplified(std::move(part));
}

void StridedCopy::split(Plan::Side side, uint64_t unit,
                        const std::function<void(const StridedCopy&)>& visit) const {
  const Region whole = region(side);
  const auto room_at = [&](uint64_t offset) { return unit - (whole.start + offset) % unit; };
  if (whole.size <= room_at(0)) {
    visit(*this);
  } else if (axes.empty()) {
    for (uint64_t done = 0; done < size; done += room_at(done)) {
      visit({source + done, destination + done, std::min(size - done, room_at(done))});
    }
  } else {
    const size_t outer =
        index_of_greatest(axes, [side](const CopyAxis& axis) { return axis.stride(side); });
    const uint64_t count = axes[outer].count;
    const uint64_t stride = axes[outer].stride(side);
    const uint64_t each = whole.size - (count - 1) * stride;
    for (uint64_t index = 0; index < count;) {
      const uint64_t room = room_at(index * stride);
      const uint64_t steps = each > room ? 1 : std::min(count - index, (room - each) / stride + 1);
      slice(outer, index, steps).split(side, unit, visit);
      index += steps;
    }
  }
}

void StridedCopy::add_tiles(Plan::Side side, uint64_t limit,
                            std::vector<StridedCopy>& tiles) const {
  if (nbytes() <= limit) {
    tiles.push_back(*this);
    return;
  }
  if (axes.empty()) {
    split(side, limit, [&](const StridedCopy& part) { tiles.push_back(part); });
    return;
  }
  // Halving an axis leaves stretches of half its span on each side. The axis that leaves the
  // longest stretches is halved, where stretches on `side` should be `kBias` times as long as those
  // on the other side.
  constexpr uint64_t kBias = 64;
  constexpr uint64_t kVectorSteps = 16;
  const auto other = side == Plan::Side::kSource ? Plan::Side::kDestination : Plan::Side::kSource;
  const size_t cut = index_of_greatest(axes, [&](const CopyAxis& axis) {
    return axis.count * std::min(axis.stride(side), kBias * axis.stride(other));
  });
  const uint64_t count = axes[cut].count;
  const uint64_t half = count > 2 * kVectorSteps ? align_up(count / 2, kVectorSteps) : count / 2;
  slice(cut, 0, half).add_tiles(side, limit, tiles);
  slice(cut, half, count - half).add_tiles(side, limit, tiles);
}

std::pair<StridedCopy, StridedCopy> StridedCopy::through_buffer(Plan::Side side,
                                                                uint64_t offset) const {
  StridedCopy in{source, offset, size};
  StridedCopy out{offset, destination, size};
  uint64_t packed = size;
  for (const CopyAxis& axis : sorted_for(side, axes)) {
    if (axis.source == 0 && side == Plan::Side::kSource) {  // An expanded axis is stored once.
      out.axes.push_back(axis);
      continue;
    }
    in.axes.push_back({axis.count, axis.source, packed});
    out.axes.push_back({axis.count, packed, axis.destination});
    packed *= axis.count;
  }
  return {simplified(std::move(in)), simplified(std::move(out))};
}

void StridedCopy::add_to(Plan& plan, Region padding) const {
  if (axes.empty()) {
    plan.add({source, destination, size}, padding);
    return;
  }
  Axes order = axes;
  if (transposes()) {
    const auto along = order.begin() + index_of_greatest(axes, [](const CopyAxis& axis) {
                         return std::min(axis.count, kLongRun);
                       });
    std::rotate(order.begin(), along, along + 1);
  }
  add_runs(plan, *this, order);
}

StridedParts find_strided_copies(const Plan& plan,
                                 const std::function<bool(const StridedCopy&)>& wanted) {
  StridedParts parts;
  std::vector<StridedCopy>& copies = parts.copies;
  const std::span<const Run> runs = plan.runs();
  size_t sorted = 0;
  const auto leave_until = [&](size_t end) {
    for (; sorted < end; ++sorted) parts.rest.add(runs[sorted]);
  };
  for (size_t index = 0; index < runs.size();) {
    const Run& run = runs[index];
    if (run.count == 1 || run.size >= kLeastCoarsePiece || run.destination_stride == 0) {
      ++index;
      continue;
    }
    auto [copy, taken] = first_copy(runs.subspan(index));
    if (wanted(copy)) {
      leave_until(index);
      sorted += taken;
      copies.push_back(std::move(copy));
      while (copies.size() > 1 && absorb(copies.end()[-2], copies.back())) copies.pop_back();
    }
    index += taken;
  }
  if (!copies.empty()) leave_until(runs.size());
  return parts;
}

Plan in_order_of(Plan::Side side, Plan plan) {
  auto [copies, ordered] = find_strided_copies(plan, &StridedCopy::transposes);
  uint64_t runs = ordered.runs().size();
  for (const StridedCopy& copy : copies) {
    runs += copy.axes.empty() ? 1 : copy.pieces() / sorted_for(side, copy.axes).front().count;
  }
  if (copies.empty() || runs > Plan::kMaxRuns) return plan;
  for (const StridedCopy& copy : copies) {
    copy.axes.empty() ? copy.add_to(ordered) : add_runs(ordered, copy, sorted_for(side, copy.axes));
  }
  return std::move(ordered);
}

}  // namespace towline
