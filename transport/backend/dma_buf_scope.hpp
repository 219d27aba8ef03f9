#pragma once

#include <map>
#include <utility>

#include <towline/storage/memory/device.hpp>

namespace towline {

/// While a scope lives, its thread exports each range of a GPU's pages only once, for all the ports
/// that register it. Each export can take its own space in the GPU's BAR1 window. A backend
/// opens a scope around its loop over the ports, and `VerbsDevice` or `FabricDomain` takes the
/// exports.
///
/// A scope holds a descriptor for each of its first ranges, and later ones are exported anew for
/// each port. The ranges must stay allocated while it lives.
class DmaBufScope {
 public:
  DmaBufScope() : outer_(std::exchange(current, this)) {}
  DmaBufScope(const DmaBufScope&) = delete;
  DmaBufScope& operator=(const DmaBufScope&) = delete;
  ~DmaBufScope() { current = outer_; }

  /// Returns a dma-buf of `pages`. The descriptor is empty if the GPU cannot make one.
  static std::shared_ptr<const Descriptor> export_pages(Device& gpu, Region pages) {
    std::shared_ptr<const Descriptor> unshared;
    const bool is_kept = current != nullptr && (current->exports_.size() < kMostExports ||
                                                current->exports_.contains({&gpu, pages}));
    auto& file = is_kept ? current->exports_[{&gpu, pages}] : unshared;
    if (!file) file = std::make_shared<Descriptor>(gpu.offer_to_nic(pages));
    return file;
  }

 private:
  static constexpr size_t kMostExports = 128;
  static inline thread_local DmaBufScope* current = nullptr;

  DmaBufScope* outer_;
  std::map<std::pair<Device*, Region>, std::shared_ptr<const Descriptor>> exports_;
};

}  // namespace towline
