#pragma once

#include <map>

#include <towline/storage/layout/plan.hpp>
#include <towline/storage/memory/device.hpp>

namespace towline {

/// Has devices carry out plans, on a stream of its own for each. One thread at a time.
class CopyQueue {
 public:
  /// Whether one device can make the whole copy: it holds all of one side, and reaches the other.
  static bool is_direct(const Memory& source, const Memory& destination);

  /// Queues the copy behind `after`, and returns its end. If it throws, nothing is left running.
  ///
  /// Either the copy is direct, or one side is pinned. In that case the other may lie anywhere, and
  /// what it has in host memory is copied at once.
  Marks copy(const Plan& plan, const Memory& source, const Memory& destination,
             const Marks& after = {});

 private:
  std::map<Device*, std::shared_ptr<Stream>> streams_;
};

/// The work that this thread has queued so far on the devices that hold `memory`.
Marks mark_current_streams(const Memory& memory, Marks others = {});

}  // namespace towline
