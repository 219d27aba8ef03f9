#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstring>
#include <utility>

#include <towline/storage/memory/bulk_copier.hpp>

namespace towline {

#ifdef __SSE2__
// NOLINTBEGIN(portability-simd-intrinsics)

void BulkCopier::copy(std::byte* to, const std::byte* from, uint64_t size) {
  // A shorter piece would leave most of its place in a round empty.
  constexpr uint64_t kLeastQueued = kBlock / 2;
  if (!past_cache_ || size < kLeastQueued) {
    std::memcpy(to, from, size);
    return;
  }
  // Only whole lines of the destination can be written past the cache.
  const uint64_t head = -reinterpret_cast<uintptr_t>(to) % kLine;
  const uint64_t end = size - (size - head) % kLine;
  std::memcpy(to, from, head);
  for (uint64_t at = head; at < end; at += kBlock) {
    next_[queued_++] = {to + at, from + at, std::min(kBlock, end - at)};
    if (queued_ == next_.size()) copy_round();
  }
  std::memcpy(to + end, from + end, size - end);
}

// Loads and stores must go through memory in order. Copying several pages in turns is five times
// slower on an AMD EPYC when the source and the destination have nearly the same offset in their
// pages, as two arenas do. But a Xeon prefetches only within a page, and needs several pages under
// way to fill its memory bus. So only the prefetches take four blocks in turns, one round ahead.
void BulkCopier::copy_round() {
  constexpr int kIntoSecondLevel = 2;
  const Round ahead = std::exchange(next_, {});
  uint64_t turn = 0;
  for (const auto [to, from, size] : prefetched_) {
    for (uint64_t at = 0; at < kBlock; at += kLine, ++turn) {
      const Block& in_turn = ahead[turn % ahead.size()];
      const uint64_t wanted = turn / ahead.size() * kLine;
      if (wanted < in_turn.size) __builtin_prefetch(in_turn.from + wanted, 0, kIntoSecondLevel);
      if (at >= size) continue;
      const auto* source = reinterpret_cast<const __m128i*>(from + at);
      auto* destination = reinterpret_cast<__m128i*>(to + at);
      const __m128i first = _mm_loadu_si128(source);
      const __m128i second = _mm_loadu_si128(source + 1);
      const __m128i third = _mm_loadu_si128(source + 2);
      const __m128i fourth = _mm_loadu_si128(source + 3);
      _mm_stream_si128(destination, first);
      _mm_stream_si128(destination + 1, second);
      _mm_stream_si128(destination + 2, third);
      _mm_stream_si128(destination + 3, fourth);
    }
  }
  prefetched_ = ahead;
  queued_ = 0;
}

void BulkCopier::finish() {
  if (!past_cache_) return;
  while (queued_ > 0 || prefetched_.front().size > 0) copy_round();
  _mm_sfence();
}

// NOLINTEND(portability-simd-intrinsics)
#else

void BulkCopier::copy(std::byte* to, const std::byte* from, uint64_t size) {
  std::memcpy(to, from, size);
}

void BulkCopier::finish() {}

#endif

}  // namespace towline
