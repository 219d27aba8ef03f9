#include <algorithm>

#include <towline/transport/backends/verbs/bounce_ring.hpp>

namespace towline::verbs {
namespace {

constexpr uint64_t kBlockBytes = 64 * kKiB;
constexpr uint64_t kRingBytes = kMiB;
constexpr uint64_t kSlabBytes = 2 * kRingBytes;

}  // namespace

BouncePool::BounceBlock BouncePool::take() {
  if (free_.empty()) {
    // With room for every block, giving one back cannot fail.
    free_.reserve((slabs_.size() + 1) * (kSlabBytes / kBlockBytes));
    const Memory memory(Allocation::create(kSlabBytes));
    const auto& slab = slabs_.emplace_back(
        memory, device_.registrations().acquire(memory.spans(), Access::kLocalWrite));
    for (uint64_t at = 0; at < kSlabBytes; at += kBlockBytes) {
      free_.push_back({{memory.spans()[0].data + at, kBlockBytes}, &slab.second});
    }
  }
  const BounceBlock block = free_.back();
  free_.pop_back();
  return block;
}

BounceRing::BounceSpace BounceRing::take(uint64_t wanted) {
  if (taken_ == kRingBytes) return {};
  if (taken_ == blocks_.size() * kBlockBytes) blocks_.push_back(pool_.take());
  const std::span rest = blocks_.back().bytes.subspan(taken_ % kBlockBytes);
  const auto address = reinterpret_cast<uintptr_t>(rest.data());
  const Registration& part = *blocks_.back().registered->find(address);
  const uint64_t size = std::min({wanted, rest.size(), part.region.end() - address});
  taken_ += size;
  return {rest.first(size), memory_region(part).lkey};
}

void BounceRing::free(uint64_t size) {
  freed_ += size;
  if (freed_ == taken_) clear();
  for (; freed_ >= kBlockBytes; freed_ -= kBlockBytes, taken_ -= kBlockBytes) {
    pool_.give_back(blocks_.front());
    blocks_.pop_front();
  }
}

void BounceRing::clear() {
  for (const BouncePool::BounceBlock& block : blocks_) pool_.give_back(block);
  blocks_.clear();
  taken_ = freed_ = 0;
}

}  // namespace towline::verbs
