#pragma once

#include <functional>
#include <optional>

#include <towline/storage/layout/plan.hpp>
#include <towline/storage/memory/device.hpp>

// Every blocking copy through a pinned ring uses this pipeline. `copy_now`, `read_on_host` and
// `read_plan` run it on their caller's thread. The transport's transfers cannot block a thread, so
// they have a `Pipeline` of their own.

namespace towline {

/// One slot of the ring, as the first stage leaves it.
struct FilledSlot {
  /// The copy from the ring's offsets to the destination's.
  Plan scatter;
  /// The marks that end the device's work on the slot. It is empty if no such work is running.
  Marks busy = {};
};

/// Calls `fill` for the next slot of a ring of `kRingBytes`, until it returns nothing. It passes
/// each slot's `scatter` to `drain`, in order. `drain` returns the marks of any work that it leaves
/// running. The two stages overlap, and however this ends, no work is left running.
void run_ring_pipeline(const std::function<std::optional<FilledSlot>(Region slot)>& fill,
                       const std::function<Marks(const Plan& scatter)>& drain);

}  // namespace towline
