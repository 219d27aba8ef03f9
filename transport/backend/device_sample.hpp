#pragma once

#include <map>
#include <mutex>

#include <towline/common/units.hpp>
#include <towline/storage/memory/device.hpp>

namespace towline {

/// Some of a device's memory, for backends to probe with. It is kept, since freeing it would wait
/// for the device. From any thread.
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
