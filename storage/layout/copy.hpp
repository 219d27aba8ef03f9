#pragma once

#include <atomic>
#include <functional>

#include <towline/storage/layout/plan.hpp>

// Copies that this thread waits for, between memory of any kind. Work that is queued on the
// memory's devices is the caller's to wait for first.

namespace towline {

/// What no one device can copy goes through a pinned ring, with the two halves overlapping.
/// False if `cancelled` turned true first. However it ends, the memory is touched no more.
bool copy_now(const Plan& plan, const Memory& source, const Memory& destination,
              const std::atomic<bool>& cancelled = false);

/// Shows `visit` the bytes of `regions`, in order and in any number of parts.
void read_on_host(const Memory& memory, std::span<const Region> regions,
                  const std::function<void(std::span<const std::byte>)>& visit);

}  // namespace towline
