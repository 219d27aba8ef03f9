#include <algorithm>

#include <towline/transport/verbs/bounce_ring.hpp>

namespace towline::verbs {

BounceRing::BounceRing(Device& device)
    : memory_(Allocation::create(kMiB)),
      registered_(device.registrations().acquire(memory_.spans(), Access::kLocalWrite)) {}

BounceRing::Space BounceRing::take(uint64_t wanted) {
  const std::span rest = Memory::Locator(memory_).at(taken_ % memory_.size());
  const auto address = reinterpret_cast<uintptr_t>(rest.data());
  const Registration& part = *registered_.find(address);
  const uint64_t size =
      std::min({wanted, memory_.size() - (taken_ - freed_), part.region.end() - address});
  taken_ += size;
  return {rest.first(size), memory_region(part).lkey};
}

}  // namespace towline::verbs
