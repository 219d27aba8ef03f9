#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <cstring>

#include <towline/storage/memory/bulk_copier.hpp>

namespace towline {

#ifdef __SSE2__
// NOLINTBEGIN(portability-simd-intrinsics)

void BulkCopier::copy(std::byte* to, const std::byte* from, uint64_t size) const {
  constexpr uint64_t kLine = 64;
  // The processor prefetches within a page, so it takes several at once to fill the memory bus.
  constexpr uint64_t kPage = 4 * kKiB;
  constexpr uint64_t kRound = 4 * kPage;
  const uint64_t head = -reinterpret_cast<uintptr_t>(to) % kLine;
  uint64_t done = 0;
  if (past_cache_ && size >= head + kRound) {
    std::memcpy(to, from, head);
    for (done = head; size - done >= kRound; done += kRound) {
      for (uint64_t line = done; line < done + kPage; line += kLine) {
        for (uint64_t at = line; at < line + kRound; at += kPage) {
          const auto* source = reinterpret_cast<const __m128i*>(from + at);
          auto* destination = reinterpret_cast<__m128i*>(to + at);
          __builtin_prefetch(source + 16);
          for (int part = 0; part < 4; ++part) {
            _mm_stream_si128(destination + part, _mm_loadu_si128(source + part));
          }
        }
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
