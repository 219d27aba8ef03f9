#pragma once

#include <functional>
#include <memory>

#include <towline/storage/layout/plan.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/transfer.hpp>

namespace towline {

class DeviceLoop;

/// Transfers within this process, on a thread and on streams of its own. Any thread may use it.
/// Destroying it finishes the copies that have started; those still gated fail when their gate
/// opens.
class Copier {
 public:
  Copier();
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  ~Copier();

  /// Fills each tensor of `into` from its namesake in `from`, once `after` has ended and this
  /// thread's current streams have done the work that they have now. Where one device can make the
  /// copy, all of that waiting is the device's, and so is that of a stream which waits for the
  /// copy. A small one on the host with no gate is made at once. Throws for an unknown name or a
  /// mismatch.
  Transfer copy(const TensorSet& from, const TensorSet& into,
                const std::optional<Event>& after = std::nullopt) const;
  /// The same, by a plan that stays within both memories.
  Transfer copy(const Plan& plan, const Memory& from, const Memory& into,
                const std::optional<Event>& after = std::nullopt) const;

  /// Runs `fill` on the copier's thread, for a copy that no plan describes. It starts once `after`
  /// has ended and this thread's current streams are done with `into`, which is held until it
  /// returns. Cancelling the transfer interrupts its waits.
  Transfer run(std::function<void()> fill, const Memory& into,
               const std::optional<Event>& after = std::nullopt) const;

 private:
  std::shared_ptr<DeviceLoop> loop_;
};

}  // namespace towline
