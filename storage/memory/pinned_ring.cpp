#include <map>
#include <mutex>

#include <towline/common/error.hpp>
#include <towline/common/process.hpp>
#include <towline/storage/memory/pinned_ring.hpp>

namespace towline {
namespace {

struct IdleRings {
  std::mutex mutex;
  std::multimap<Device*, std::shared_ptr<Allocation>> by_device;
};

constexpr size_t kMostIdleRings = 32;

}  // namespace

Memory borrow_ring(Device& device) {
  // The list is never destroyed, since transfers may end while the process exits.
  static auto* const kIdle = new IdleRings;
  std::unique_lock lock(kIdle->mutex);
  const auto idle = kIdle->by_device.extract(&device);
  lock.unlock();
  const auto ring = idle ? idle.mapped() : Allocation::create(kRingBytes, Location::pinned(device));
  const auto give_back = [&device, ring, process = ProcessMark()](Allocation* /*same*/) {
    if (process.inherited()) return;
    const std::scoped_lock listing(kIdle->mutex);
    if (kIdle->by_device.size() >= kMostIdleRings) return;
    // With no memory to list it, the ring is freed.
    static_cast<void>(attempt([&] { kIdle->by_device.emplace(&device, ring); }));
  };
  return Memory(std::shared_ptr<Allocation>(ring.get(), give_back));
}

}  // namespace towline
