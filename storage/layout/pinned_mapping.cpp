#include <towline/common/background.hpp>
#include <towline/storage/layout/pinned_mapping.hpp>
#include <towline/storage/memory/device.hpp>

namespace towline {

Memory PinnedMapping::pin_for(Plan& plan, Device& device) {
  std::vector<Span> windows;
  Plan moved;
  for (const auto& [index, part] : plan.split(Plan::Side::kSource, kWindowBytes)) {
    const uint64_t skipped = (index - windows.size()) * kWindowBytes;
    windows.push_back(window(index, device));
    for (Run run : part.runs()) {
      run.source -= skipped;
      moved.add(run);
    }
  }
  plan = std::move(moved);
  return Memory(std::move(windows));
}

Span PinnedMapping::window(uint64_t index, Device& device) {
  const uint64_t start = index * kWindowBytes;
  const Region region{mapping_->region().start + start, std::min(kWindowBytes, size() - start)};
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Allocation>& known = pinned_[index];
  if (!known) {
    // A pair drops its second first, so the pages are unpinned before they are unmapped.
    auto kept = std::make_shared<std::pair<std::shared_ptr<Allocation>, std::shared_ptr<void>>>(
        mapping_, nullptr);
    if (failure_.ok()) {
      failure_ = attempt([&] { kept->second = device.pin_read_only(whole_pages(region)); });
    }
    failure_.check();
    known = std::make_shared<Allocation>(region.pointer(), region.size, slow_to_free(kept));
  }
  return {known->data(), known->size(), known};
}

}  // namespace towline
