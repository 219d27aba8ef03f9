#include <map>
#include <mutex>

#include <towline/common/error.hpp>
#include <towline/common/process.hpp>
#include <towline/storage/memory/pinned_ring.hpp>

namespace towline {
namespace {

struct IdleRings {
  std::mutex mutex;
  std::multimap<std::pair<Device*, uint64_t>, std::shared_ptr<Allocation>> by_device_and_size;
  uint64_t bytes = 0;
};

constexpr uint64_t kMostIdleBytes = 32 * kRingBytes;

}  // namespace

Memory borrow_ring(Device& device, uint64_t size) {
  // The list is never destroyed, since transfers may end while the process exits.
  static auto* const kIdle = new IdleRings;
  std::unique_lock lock(kIdle->mutex);
  const auto idle = kIdle->by_device_and_size.extract({&device, size});
  if (idle) kIdle->bytes -= size;
  lock.unlock();
  const auto ring = idle ? idle.mapped() : Allocation::create(size, Location::pinned(device));
  const auto give_back = [&device, ring, process = ProcessMark()](Allocation* /*same*/) {
    if (process.inherited()) return;
    const std::scoped_lock listing(kIdle->mutex);
    if (kIdle->bytes + ring->size() > kMostIdleBytes) return;
    // With no memory to list it, the ring is freed.
    static_cast<void>(attempt([&] {
      kIdle->by_device_and_size.emplace(std::pair(&device, ring->size()), ring);
      kIdle->bytes += ring->size();
    }));
  };
  return Memory(std::shared_ptr<Allocation>(ring.get(), give_back));
}

}  // namespace towline
