#pragma once

#include <functional>
#include <memory>

#include <towline/storage/layout/plan.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/transfer.hpp>

namespace towline {

class DeviceLoop;

/// A copier runs transfers within this process, on a thread and on streams of its own. Any thread
/// may use it. Destroying it finishes the copies that have started. A copy that still waits for its
/// gate fails when the gate opens.
class Copier {
 public:
  Copier();
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  ~Copier();

  /// Fills each tensor of `into` from the tensor of the same name in `from`. The copy starts once
  /// `after` has ended and this thread's current streams have done the work that they have now. If
  /// one device can make the copy, that device does the waiting and the host does not, and the same
  /// holds for a stream that waits for the copy. A small copy on the host with no gate is made
  /// before this returns. Throws for an unknown name or a mismatch.
  Transfer copy(const TensorSet& from, const TensorSet& into,
                const std::optional<Event>& after = std::nullopt) const;
  /// Copies in the same way by a plan, which must stay within both memories.
  Transfer copy(const Plan& plan, const Memory& from, const Memory& into,
                const std::optional<Event>& after = std::nullopt) const;

  /// Runs `fill` on the copier's thread, for a copy that no plan describes. It starts once `after`
  /// has ended and this thread's current streams are done with `into`. The memory is held until
  /// `fill` returns. Cancelling the transfer interrupts any wait inside `fill`.
  Transfer run(std::function<void()> fill, const Memory& into,
               const std::optional<Event>& after = std::nullopt) const;

 private:
  std::shared_ptr<DeviceLoop> loop_;
};

}  // namespace towline
