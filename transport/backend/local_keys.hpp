#pragma once

#include <towline/common/units.hpp>
#include <towline/storage/memory/registration_cache.hpp>
#include <towline/transport/backend/job.hpp>

// `RailLink` and `UcxLink` register the initiator's own memory with these functions when they
// prepare a batch. `SendQueue` and `UcxEndpoint` call them as they post slices. Any thread may call
// them.

namespace towline {

/// Returns true if copying a span through a bounce buffer costs less than registering its
/// allocation.
inline bool is_bounced(const Span& span) {
  return span.owner->size() <= 64 * kKiB && span.owner->device() == nullptr;
}

/// Lists the batch's allocations that are too large to bounce. They are registered whole, so that
/// any later view of them is found in the cache.
inline std::vector<Span> spans_to_register(const Batch& batch) {
  std::vector<Span> whole;
  for (const Span& span : batch.local.spans()) {
    if (!is_bounced(span)) whole.push_back({span.owner->data(), span.owner->size(), span.owner});
  }
  return whole;
}

inline Access local_access(const Batch& batch) {
  return batch.reads() ? Access::kLocalWrite : Access::kLocalRead;
}

inline RegisteredMemory register_local(const Batch& batch, RegistrationCache& cache) {
  const std::vector<Span> whole = spans_to_register(batch);
  return whole.empty() ? RegisteredMemory() : cache.acquire(whole, local_access(batch));
}

}  // namespace towline
