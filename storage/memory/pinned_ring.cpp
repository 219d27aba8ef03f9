#include <map>
#include <mutex>

#include <towline/common/error.hpp>
#include <towline/common/process.hpp>
#include <towline/storage/memory/pinned_ring.hpp>

namespace towline {
namespace {

class IdleRings {
 public:
  /// Never destroyed: transfers may end while the process exits.
  static IdleRings& get() {
    static auto* const kRings = new IdleRings;
    return *kRings;
  }

  std::shared_ptr<Allocation> take(Device& device) {
    const std::scoped_lock lock(mutex_);
    auto found = rings_.extract(&device);
    return found ? std::move(found.mapped()) : nullptr;
  }

  void put(Device& device, const std::shared_ptr<Allocation>& ring) {
    constexpr size_t kMostIdle = 32;
    const std::scoped_lock lock(mutex_);
    if (rings_.size() < kMostIdle) rings_.emplace(&device, ring);
  }

 private:
  std::mutex mutex_;
  std::multimap<Device*, std::shared_ptr<Allocation>> rings_;
};

}  // namespace

Memory borrow_ring(Device& device) {
  std::shared_ptr<Allocation> ring = IdleRings::get().take(device);
  if (!ring) ring = Allocation::create(kRingBytes, Location::pinned(device));
  const auto give_back = [&device, ring, process = ProcessMark()](Allocation* /*same*/) {
    if (process.inherited()) return;
    // With no memory to list it, the ring is freed.
    static_cast<void>(attempt([&] { IdleRings::get().put(device, ring); }));
  };
  return Memory(std::shared_ptr<Allocation>(ring.get(), give_back));
}

}  // namespace towline
