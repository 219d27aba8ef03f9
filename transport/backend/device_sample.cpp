#include <map>

#include <towline/common/units.hpp>
#include <towline/transport/backend/device_sample.hpp>

namespace towline {

Region sample_of(Device& device) {
  constexpr uint64_t kLargestPage = 2 * kMiB;
  static auto* const kSamples = new std::map<Device*, std::shared_ptr<Allocation>>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Allocation>& sample = (*kSamples)[&device];
  if (!sample) sample = device.allocate(kLargestPage);
  return sample->region();
}

}  // namespace towline
