#pragma once

#include <cstddef>

// Loops over thousands of tensors stall on cache misses. storage/tensor prefetches their objects
// with this header, on whichever thread runs the loop.

namespace towline {

/// A loop over scattered objects prefetches this many steps ahead.
inline constexpr size_t kPrefetchLead = 8;

/// Starts to bring `object`, which may be null, into the cache.
///
/// GCC drops a call to any function that only prefetches, so such callers must be inlined too.
template <class Object>
[[gnu::always_inline]] inline void prefetch(const Object* object) {
  constexpr size_t kLine = 64;
  if (object == nullptr) return;
  for (size_t at = 0; at < sizeof(Object) + kLine - alignof(Object); at += kLine) {
    __builtin_prefetch(reinterpret_cast<const char*>(object) + at);
  }
}

}  // namespace towline
