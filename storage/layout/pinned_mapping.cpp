#include <towline/common/background.hpp>
#include <towline/storage/layout/pinned_mapping.hpp>
#include <towline/storage/memory/device.hpp>

namespace towline {

void PinnedMapping::pin(const Plan& plan, Device& device) {
  for (const auto& [index, part] : plan.split(Plan::Side::kSource, kWindowBytes)) {
    if (find_window(index)) continue;
    const std::scoped_lock pinning(pinning_);
    if (find_window(index)) continue;
    const uint64_t start = index * kWindowBytes;
    const Region region{mapping_->region().start + start, std::min(kWindowBytes, size() - start)};
    // A pair drops its second first, so the pages are unpinned before they are unmapped.
    auto kept = std::make_shared<std::pair<std::shared_ptr<Allocation>, std::shared_ptr<void>>>(
        mapping_, nullptr);
    if (failure_.ok()) {
      failure_ = attempt([&] { kept->second = device.pin_read_only(whole_pages(region)); });
    }
    failure_.check();
    auto window = std::make_shared<Allocation>(region.pointer(), region.size, slow_to_free(kept));
    const std::scoped_lock lock(mutex_);
    pinned_.emplace(index, std::move(window));
  }
}

std::optional<Memory> PinnedMapping::find(Plan& plan) {
  std::vector<Span> windows;
  Plan moved;
  for (const auto& [index, part] : plan.split(Plan::Side::kSource, kWindowBytes)) {
    const std::shared_ptr<Allocation> window = find_window(index);
    if (!window) return std::nullopt;
    const uint64_t skipped = (index - windows.size()) * kWindowBytes;
    windows.push_back({window->data(), window->size(), window});
    for (Run run : part.runs()) {
      run.source -= skipped;
      moved.add(run);
    }
  }
  plan = std::move(moved);
  return Memory(std::move(windows));
}

std::shared_ptr<Allocation> PinnedMapping::find_window(uint64_t index) {
  const std::scoped_lock lock(mutex_);
  const auto found = pinned_.find(index);
  return found == pinned_.end() ? nullptr : found->second;
}

}  // namespace towline
