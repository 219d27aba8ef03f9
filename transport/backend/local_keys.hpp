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

/// Registers the batch's allocations that are too large to bounce. They are registered whole, so
/// that any later view of them is found in the cache.
inline RegisteredMemory register_local(const Batch& batch, RegistrationCache& cache) {
  std::vector<Span> whole;
  for (const Span& span : batch.local.spans()) {
    if (!is_bounced(span)) whole.push_back({span.owner->data(), span.owner->size(), span.owner});
  }
  if (whole.empty()) return {};
  return cache.acquire(whole, batch.reads() ? Access::kLocalWrite : Access::kLocalRead);
}

}  // namespace towline
