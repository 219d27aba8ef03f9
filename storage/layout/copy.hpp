#pragma once

#include <atomic>
#include <functional>

#include <towline/storage/layout/plan.hpp>

// These copies work on memory of any kind, and block the calling thread until they end. TensorSet,
// Copier, Residency, PullJob, the checkpoint code and a pool's node use them, from any thread. The
// caller must first wait for any work that is queued on the memory's devices.

namespace towline {

/// Carries out `plan`. If no single device can make the copy, it goes through a pinned ring, which
/// is filled and drained at the same time. Returns false if `cancelled` turned true first. Once it
/// has returned or thrown, the memory is no longer touched.
bool copy_now(const Plan& plan, const Memory& source, const Memory& destination,
              const std::atomic<bool>& cancelled = false);

/// Passes the bytes of `regions` to `visit` in host memory, in order and in any number of parts.
void read_on_host(const Memory& memory, std::span<const Region> regions,
                  const std::function<void(std::span<const std::byte>)>& visit);

}  // namespace towline
