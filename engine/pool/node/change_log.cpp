#include <algorithm>

#include <towline/common/parallel.hpp>
#include <towline/engine/pool/node/change_log.hpp>
#include <towline/engine/pool/protocol/change_costs.hpp>
#include <towline/storage/layout/changes/change_finder.hpp>

namespace towline::pooling {
namespace {

/// Compares each tensor's part of one extent, at the width of its elements.
ExtentChanges compare_extent(const Layout& layout, Region extent, const Span& now,
                             const Span& before, ChangeFinder& finder) {
  ExtentChanges changes;
  if (now.data == before.data) return changes;
  const auto end_of = [](const Layout::Extent& tensors) { return tensors.region.end(); };
  for (auto tensors = std::ranges::upper_bound(layout.extents(), extent.start, {}, end_of);
       tensors != layout.extents().end() && tensors->region.start < extent.end(); ++tensors) {
    const uint64_t start = std::max(extent.start, tensors->region.start);
    const Region part{start, std::min(extent.end(), tensors->region.end()) - start};
    const uint8_t width = change_width(layout.entries()[tensors->entries[0]].view.dtype.size());
    std::optional<std::span<Change>> found;
    if ((start - tensors->region.start) % width == 0 && part.size % width == 0) {
      found = finder.compare({now.data + (start - extent.start), part.size},
                             {before.data + (start - extent.start), part.size}, width,
                             most_changes(part.size, width, 0));
    }
    if (!found) {
      changes.rewritten.push_back(part);
      continue;
    }
    for (Change& change : *found) change.offset += start;
    encode_changes(*found, width, ChangeValues::kDifferences, changes.blocks);
  }
  return changes;
}

}  // namespace

void VersionDelta::begin_unchanged(const VersionRecord& record, Arc arc) {
  const std::scoped_lock lock(mutex_);
  for (const uint32_t extent : extents_on(record, arc)) extents_[extent];
}

void VersionDelta::add(std::vector<ChangeBlock> blocks, std::span<const Region> rewritten) {
  const std::scoped_lock lock(mutex_);
  for (const Region& region : rewritten) {
    extents_.at(region.start / extent_size_).rewritten.push_back(region);
  }
  for (ChangeBlock& block : blocks) {
    ExtentChanges& changes = extents_.at(block.region.start / extent_size_);
    keep(std::move(block), changes);
  }
}

void VersionDelta::keep(ChangeBlock block, ExtentChanges& changes) {
  if (bytes_ + block.wire_size() > room_) {
    changes.rewritten.push_back(block.region);
    return;
  }
  bytes_ += block.wire_size();
  block.codes.shrink_to_fit();
  changes.blocks.push_back(std::move(block));
}

void VersionDelta::complete(const ShareTable& shares) {
  const std::scoped_lock one_at_a_time(comparing_);
  const std::optional<HeldVersion> version = shares.find(to);
  const std::optional<HeldVersion> earlier = shares.find(from);
  if (!version || !version->layout || !earlier ||
      earlier->record->layout_digest != version->record->layout_digest) {
    return;
  }
  const ResidentExtents now(shares, to);
  const ResidentExtents before(shares, from);
  std::vector<uint64_t> unknown;
  for (const auto& [extent, resident] : now.all()) {
    const bool is_known = visit(extent, [](const ExtentChanges& /*changes*/) { return true; });
    if (!is_known && before.find(extent) != nullptr) unknown.push_back(extent);
  }
  if (unknown.empty()) return;
  const Layout layout = Layout::parse(*version->layout);
  for_each_in_parallel<ChangeFinder>(
      unknown.size(), unknown.size() * extent_size_, [&](ChangeFinder& finder, size_t index) {
        const uint64_t extent = unknown[index];
        ExtentChanges found = compare_extent(layout, extent_region(*version->record, extent),
                                             *now.find(extent), *before.find(extent), finder);
        ExtentChanges kept{{}, std::move(found.rewritten)};
        const std::scoped_lock lock(mutex_);
        for (ChangeBlock& block : found.blocks) keep(std::move(block), kept);
        // The extent counts as known only once all of its changes are there.
        extents_.emplace(extent, std::move(kept));
      });
}

bool VersionDelta::visit(uint64_t extent,
                         const std::function<bool(const ExtentChanges&)>& visit) const {
  const std::shared_lock lock(mutex_);
  const auto found = extents_.find(extent);
  return found != extents_.end() && visit(found->second);
}

std::shared_ptr<const ChangeLog> change_log_of(ShareTable& shares, ContentId content) {
  constexpr size_t kMostSteps = 16;
  const std::optional<HeldVersion> version = shares.find(content);
  if (!version || version->record->previous == ContentId{}) return nullptr;
  if (version->changes) return version->changes;

  uint64_t held = 0;
  for (const auto& [arc, copy] : version->copies) held += share_size(*version->record, arc);
  const uint64_t room = std::max(held / 8, 64 * kKiB);
  auto log = std::make_shared<ChangeLog>();
  log->steps.push_back(std::make_shared<VersionDelta>(*version->record, room));
  if (const auto earlier = shares.find(version->record->previous); earlier && earlier->changes) {
    uint64_t bytes = 0;
    for (const std::shared_ptr<VersionDelta>& step : earlier->changes->steps) {
      bytes += step->bytes();
      if (bytes > room || log->steps.size() == kMostSteps) break;
      log->steps.push_back(step);
    }
  }
  std::shared_ptr<const ChangeLog> kept;
  shares.edit(content, [&](HeldVersion& now) {
    if (!now.changes) now.changes = log;
    kept = now.changes;
  });
  return kept;
}

}  // namespace towline::pooling
