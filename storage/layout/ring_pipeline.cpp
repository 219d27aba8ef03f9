#include <array>
#include <utility>

#include <towline/common/error.hpp>
#include <towline/storage/layout/ring_pipeline.hpp>
#include <towline/storage/memory/pinned_ring.hpp>

namespace towline {

void run_ring_pipeline(const std::function<std::optional<FilledSlot>(Region slot)>& fill,
                       const std::function<Marks(const Plan& scatter)>& drain) {
  std::array<FilledSlot, kRingBytes / kChunkBytes> slots;
  uint64_t drained = 0;
  const auto drain_until = [&](uint64_t end) {
    for (; drained < end; ++drained) {
      FilledSlot& slot = slots.at(drained % slots.size());
      await(slot.busy);
      slot.busy = drain(std::exchange(slot.scatter, {}));
    }
  };
  Status outcome = attempt([&] {
    uint64_t filled = 0;
    for (;; ++filled) {
      FilledSlot& slot = slots.at(filled % slots.size());
      await(slot.busy);
      std::optional<FilledSlot> next = fill({filled % slots.size() * kChunkBytes, kChunkBytes});
      if (!next) break;
      slot = std::move(*next);
      // A slot that a device is still filling is drained only after the next fill has been queued,
      // so that the device never waits for this thread.
      drain_until(slot.busy.empty() ? filled + 1 : filled);
    }
    drain_until(filled);
  });
  for (const FilledSlot& slot : slots) {
    if (Status ended = attempt([&] { await(slot.busy); }); outcome.ok()) outcome = std::move(ended);
  }
  outcome.check();
}

}  // namespace towline
