#pragma once

#include <map>

#include <towline/storage/layout/plan.hpp>
#include <towline/storage/memory/device.hpp>

namespace towline {

/// Queues plans on devices without waiting for them, on a stream of its own for each device.
/// `copy_now` and `read_plan` use one on their caller's thread, and the transport's DeviceLoop uses
/// them on its loop. Only one thread may use a queue at a time.
class CopyQueue {
 public:
  /// True if one device can make the whole copy, because it holds all of one side and reaches the
  /// other.
  static bool is_direct(const Memory& source, const Memory& destination);

  /// Queues the copy behind `after`, and returns the marks of its end. If it throws, nothing is
  /// left running.
  ///
  /// The copy must be direct, or else one side must be pinned. In the second case the other side
  /// may lie anywhere, and its parts in host memory are copied before this returns.
  Marks copy(const Plan& plan, const Memory& source, const Memory& destination,
             const Marks& after = {});

 private:
  std::map<Device*, std::shared_ptr<Stream>> streams_;
};

/// Returns `others`, plus a mark of the work so far on this thread's current stream of each device
/// that holds `memory`.
Marks mark_current_streams(const Memory& memory, Marks others = {});

}  // namespace towline
