#include <atomic>

#include <towline/storage/layout/copy.hpp>
#include <towline/storage/layout/planner.hpp>
#include <towline/transport/copier.hpp>
#include <towline/transport/device_loop.hpp>

namespace towline {
namespace {

/// Up to this size, copying takes less time than waking a thread does.
constexpr uint64_t kLargestInline = 64 * kKiB;

/// Whoever claims it first, the copying thread or a canceller, ends it.
struct Copy final : Transfer::Work {
  Memory from;
  Memory into;
  Plan plan;
  bool by_device;
  Event ended;
  std::atomic<bool> claimed = false;
  std::atomic<bool> cancelled = false;

  Copy(Memory source, Memory destination, Plan planned)
      : from(std::move(source)),
        into(std::move(destination)),
        plan(std::move(planned)),
        by_device(CopyQueue::is_direct(from, into)) {}

  static Status cancellation() { return {Code::kCancelled, "the copy was cancelled"}; }

  void request_stop() override { abandon(cancellation()); }

  void end(Status status) {
    from = into = {};
    ended.set(std::move(status));
  }

  void abandon(Status why) {
    cancelled = true;
    if (!claimed.exchange(true)) end(std::move(why));
  }

  void run(DeviceLoop& loop, const Marks& after) {
    if (claimed.exchange(true)) return;
    if (!by_device) {
      end(attempt([&] {
        if (!copy_now(plan, from, into, cancelled)) cancellation().check();
      }));
      return;
    }
    const auto queued = loop.copy(plan, from, into, after,
                                  [event = ended](const Status& outcome) { event.set(outcome); });
    from = into = {};
    if (queued) ended.set_queued(*queued);
  }
};

}  // namespace

Copier::Copier() : loop_(std::make_shared<DeviceLoop>("towline-copy")) {}

Copier::~Copier() {
  // Here, because a gate's callback could otherwise drop the last reference on the loop's thread.
  if (!loop_->inherited()) loop_->stop();
}

Transfer Copier::copy(const TensorSet& from, const TensorSet& into,
                      const std::optional<Event>& after) const {
  return copy(plan_copy(from.layout(), into.layout()), from.memory(), into.memory(), after);
}

Transfer Copier::copy(const Plan& plan, const Memory& from, const Memory& into,
                      const std::optional<Event>& after) const {
  if (!after && plan.nbytes() <= kLargestInline && !from.on_device() && !into.on_device()) {
    Plan::Cursor cursor(plan);
    copy_pieces(cursor, from, into);
    const Event ended;
    ended.set();
    return {ended, {}};
  }
  const auto copy = std::make_shared<Copy>(from, into, plan);
  const auto start = [copy, weak = std::weak_ptr(loop_)](const Status& opened,
                                                         const Marks& marks = {}) {
    const auto loop = weak.lock();
    const Task task = [copy, opened, marks, on = loop.get()] {
      opened.ok() ? copy->run(*on, marks) : copy->abandon(opened);
    };
    if (!loop || !loop->post(task)) {
      copy->abandon({Code::kCancelled, "the copier has gone, or belongs to the parent process"});
    }
  };
  if (const auto gate = gate_for(from, gate_for(into, after))) {
    copy->by_device ? gate->on_queued(start) : gate->on_end(start);
  } else {
    start({});
  }
  return {copy->ended, copy, copy};
}

}  // namespace towline
