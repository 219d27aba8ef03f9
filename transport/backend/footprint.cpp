#include <algorithm>

#include <towline/transport/backend/footprint.hpp>

namespace towline {

void Footprint::Pattern::simplify() {
  std::vector<PatternAxis> kept;
  for (const PatternAxis& axis : axes) {
    if (kept.empty() && axis.stride <= piece.size) {
      piece.size += (axis.count - 1) * axis.stride;
    } else if (!kept.empty() && axis.stride % kept.back().stride == 0 &&
               axis.stride / kept.back().stride <= kept.back().count) {
      kept.back().count += (axis.count - 1) * (axis.stride / kept.back().stride);
    } else {
      kept.push_back(axis);
    }
  }
  axes = std::move(kept);
}

auto Footprint::Pattern::find(uint64_t offset, size_t depth, uint64_t stride) const -> GapFreeRun {
  if (depth == 0) return {offset < piece.size ? piece.size - offset : 0};
  uint64_t inner_bytes = piece.size;
  for (const PatternAxis& inner : std::span(axes).first(depth - 1)) {
    inner_bytes += (inner.count - 1) * inner.stride;
  }
  // More than one step can reach the offset only where the tensor's rows interleave.
  const PatternAxis& axis = axes[depth - 1];
  for (uint64_t steps = std::min(offset / axis.stride + 1, axis.count); steps > 0; --steps) {
    const uint64_t rest = offset - (steps - 1) * axis.stride;
    if (rest >= inner_bytes) break;
    GapFreeRun hit = find(rest, depth - 1, stride);
    if (hit.room == 0) continue;
    if (stride != 0 && stride % axis.stride == 0) {
      hit.repeats = std::max(hit.repeats, (axis.count - steps) / (stride / axis.stride) + 1);
    }
    return hit;
  }
  return {};
}

void Footprint::Pattern::list(uint64_t start, size_t depth, std::vector<Region>& into) const {
  if (depth == 0) {
    into.push_back({start, piece.size});
    return;
  }
  for (uint64_t step = 0; step < axes[depth - 1].count; ++step) {
    list(start + step * axes[depth - 1].stride, depth - 1, into);
  }
}

void Footprint::join(std::vector<Pattern>& patterns) {
  for (size_t before = SIZE_MAX; patterns.size() < before;) {
    before = patterns.size();
    for (Pattern& pattern : patterns) pattern.simplify();
    std::ranges::sort(patterns);
    std::vector<Pattern> joined;
    for (Pattern& next : patterns) {
      if (joined.empty() || joined.back().axes != next.axes ||
          joined.back().piece.end() < next.piece.start) {
        joined.push_back(std::move(next));
        continue;
      }
      Region& piece = joined.back().piece;
      piece.size = std::max(piece.end(), next.piece.end()) - piece.start;
    }
    patterns = std::move(joined);
  }
}

std::shared_ptr<const Footprint> Footprint::of(const Layout& layout, uint64_t size) {
  Footprint made;
  uint64_t end = 0;
  for (const Layout::Extent& extent : layout.extents()) {
    const auto& [region, entries] = extent;
    if (end + layout.padding_before(extent).size < region.start) {
      made.extents_.push_back({{end, region.start - end}, {}});
    }
    end = region.end();
    const auto is_plain = [&](size_t index) {
      return layout.entries()[index].view.is_contiguous();
    };
    if (std::ranges::all_of(entries, is_plain)) continue;
    std::vector<Pattern> patterns;
    for (const size_t index : entries) {
      const View& view = layout.entries()[index].view;
      Pattern& pattern = patterns.emplace_back();
      pattern.piece = {view.offset, view.dtype.size()};
      for (const size_t dim : view.memory_order()) {
        pattern.axes.push_back({static_cast<uint64_t>(view.strides[dim]) * view.dtype.size(),
                                static_cast<uint64_t>(view.shape[dim])});
      }
    }
    join(patterns);
    // The sort puts the patterns with no axes first, so one that fills the extent is at the front.
    if (patterns.front().piece != region) made.extents_.push_back({region, std::move(patterns)});
  }
  if (end < size) made.extents_.push_back({{end, size - end}, {}});
  return made.extents_.empty() ? nullptr : std::make_shared<const Footprint>(std::move(made));
}

std::optional<std::vector<Region>> Footprint::pieces(uint64_t size, uint64_t most) const {
  std::vector<Region> listed;
  uint64_t end = 0;
  for (const GappedExtent& extent : extents_) {
    listed.push_back({end, extent.region.start - end});
    end = extent.region.end();
    for (const Pattern& pattern : extent.patterns) {
      uint64_t count = 1;
      for (const PatternAxis& axis : pattern.axes) count *= axis.count;
      if (count > most) return std::nullopt;
      most -= count;
      pattern.list(pattern.piece.start, pattern.axes.size(), listed);
    }
  }
  listed.push_back({end, size - end});
  return merge_regions(std::move(listed));
}

auto Footprint::find(uint64_t offset, uint64_t stride, size_t& hint) const -> GapFreeRun {
  const auto extent = std::ranges::upper_bound(
      extents_, offset, {}, [](const GappedExtent& each) { return each.region.end(); });
  if (extent == extents_.end()) return {UINT64_MAX - offset};
  if (offset < extent->region.start) return {extent->region.start - offset};
  const std::vector<Pattern>& patterns = extent->patterns;
  for (size_t tried = 0; tried < patterns.size(); ++tried, ++hint) {
    if (hint >= patterns.size()) hint = 0;
    const Pattern& pattern = patterns[hint];
    if (offset < pattern.piece.start) continue;
    const GapFreeRun hit = pattern.find(offset - pattern.piece.start, pattern.axes.size(), stride);
    if (hit.room > 0) return hit;
  }
  return {};
}

bool Footprint::holds(Region first, uint64_t count, uint64_t stride, size_t& hint) const {
  if (first.size == 0) return true;
  if (stride == 0) count = std::min<uint64_t>(count, 1);
  for (uint64_t index = 0; index < count;) {
    const uint64_t start = first.start + index * stride;
    const GapFreeRun hit = find(start, stride, hint);
    if (hit.room >= first.size) {
      index += std::max(hit.repeats, stride == 0 ? 1 : (hit.room - first.size) / stride + 1);
      continue;
    }
    for (uint64_t used = 0; used < first.size;) {
      const uint64_t room = find(start + used, 0, hint).room;
      if (room == 0) return false;
      used += room;
    }
    ++index;
  }
  return true;
}

}  // namespace towline
