#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <cstring>

#include <towline/storage/memory/bulk_copier.hpp>

namespace towline {

#ifdef __SSE2__
// NOLINTBEGIN(portability-simd-intrinsics)

// Loads and stores must go through memory in order. Copying several pages in turns is five times
// slower on an AMD EPYC when the source and the destination have nearly the same offset in their
// pages, as two arenas do. But a Xeon prefetches only within a page, and needs several pages under
// way to fill its memory bus. So only the prefetches take four pages in turns, one round ahead.
void BulkCopier::copy(std::byte* to, const std::byte* from, uint64_t size) const {
  constexpr uint64_t kLine = 64;
  constexpr uint64_t kPage = 4 * kKiB;
  constexpr uint64_t kPages = 4;
  constexpr uint64_t kRound = kPages * kPage;
  constexpr int kIntoSecondLevel = 2;
  const uint64_t head = -reinterpret_cast<uintptr_t>(to) % kLine;
  uint64_t done = 0;
  if (past_cache_ && size >= head + kRound) {
    std::memcpy(to, from, head);
    for (done = head; size - done >= kRound; done += kRound) {
      const bool is_first = done == head;
      const bool has_next = size - done >= 2 * kRound;
      for (uint64_t line = 0; line < kRound / kLine; ++line) {
        const std::byte* in_turn = from + done + line % kPages * kPage + line / kPages * kLine;
        if (is_first) __builtin_prefetch(in_turn, 0, kIntoSecondLevel);
        if (has_next) __builtin_prefetch(in_turn + kRound, 0, kIntoSecondLevel);
        const auto* source = reinterpret_cast<const __m128i*>(from + done + line * kLine);
        auto* destination = reinterpret_cast<__m128i*>(to + done + line * kLine);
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
  }
  std::memcpy(to + done, from + done, size - done);
}

BulkCopier::~BulkCopier() {
  if (past_cache_) _mm_sfence();
}

// NOLINTEND(portability-simd-intrinsics)
#else

void BulkCopier::copy(std::byte* to, const std::byte* from, uint64_t size) const {
  std::memcpy(to, from, size);
}

BulkCopier::~BulkCopier() = default;

#endif

}  // namespace towline
