#pragma once

#include <map>
#include <mutex>

#include <towline/common/units.hpp>
#include <towline/storage/memory/device.hpp>

namespace towline {

/// Returns a small piece of a device's memory, which verbs and ucx register to probe for GPUDirect.
/// It is never freed, since freeing would wait for the device. Any thread may call this.
inline Region sample_of(Device& device) {
  constexpr uint64_t kLargestPage = 2 * kMiB;
  static auto* const kSamples = new std::map<Device*, std::shared_ptr<Allocation>>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Allocation>& sample = (*kSamples)[&device];
  if (!sample) sample = device.allocate(kLargestPage);
  return sample->region();
}

}  // namespace towline
