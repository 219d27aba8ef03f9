#include <atomic>

#include <towline/common/wait.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/storage/layout/planner.hpp>
#include <towline/transport/copier.hpp>
#include <towline/transport/io/device_loop.hpp>

namespace towline {
namespace {

/// Up to this size, copying takes less time than waking a thread does.
constexpr uint64_t kLargestInline = 64 * kKiB;

/// One copy within this process. The copying thread and a canceller race to set `claimed`, and the
/// winner ends the copy.
struct LocalCopy final : Transfer::Work {
  Memory from;
  Memory into;
  Plan plan;
  /// If this function is set, it runs in place of a copy from `from` by the plan.
  std::function<void()> fill;
  bool by_device = false;
  Event ended;
  std::atomic<bool> claimed = false;
  std::atomic<bool> cancelled = false;

  LocalCopy(Memory source, Memory destination, Plan planned)
      : from(std::move(source)),
        into(std::move(destination)),
        plan(std::move(planned)),
        by_device(CopyQueue::is_direct(from, into)) {}
  LocalCopy(std::function<void()> filling, Memory destination)
      : into(std::move(destination)), fill(std::move(filling)) {}

  static Status cancellation() { return {Code::kCancelled, "the copy was cancelled"}; }

  void request_stop() override { abandon(cancellation()); }

  void end(Status status) {
    from = into = {};
    fill = nullptr;
    ended.set(std::move(status));
  }

  void abandon(Status why) {
    cancelled = true;
    if (!claimed.exchange(true)) end(std::move(why));
  }

  void run_on_host() const {
    if (!fill) {
      if (!copy_now(plan, from, into, cancelled)) cancellation().check();
      return;
    }
    const InterruptScope cancellable([this] {
      if (cancelled) cancellation().check();
    });
    fill();
  }

  void run(DeviceLoop& loop, const Marks& after) {
    if (claimed.exchange(true)) return;
    if (!by_device) {
      end(attempt([&] { run_on_host(); }));
      return;
    }
    std::optional<Marks> queued;
    const Status status = attempt([&] {
      queued = loop.copy(plan, from, into, after,
                         [event = ended](const Status& outcome) { event.set(outcome); });
    });
    from = into = {};
    if (!status.ok()) ended.set(status);
    if (queued) ended.set_queued(std::move(*queued));
  }
};

Transfer start_copy(const std::shared_ptr<DeviceLoop>& copier,
                    const std::shared_ptr<LocalCopy>& copy, const std::optional<Event>& after) {
  const auto start = [copy, weak = std::weak_ptr(copier)](const Status& opened,
                                                          const Marks& marks = {}) {
    const auto loop = weak.lock();
    const Status posted = attempt([&] {
      const Task task = [copy, opened, after = marks, on = loop.get()] {
        opened.ok() ? copy->run(*on, after) : copy->abandon(opened);
      };
      if (!loop || !loop->post(task)) {
        throw CancelledError("the copier has gone, or belongs to the parent process");
      }
    });
    if (!posted.ok()) copy->abandon(posted);
  };
  if (const auto gate = gate_for(copy->from, gate_for(copy->into, after))) {
    copy->by_device ? gate->on_queued(start) : gate->on_end(start);
  } else {
    start({});
  }
  return {copy->ended, copy, copy};
}

}  // namespace

Copier::Copier() : loop_(std::make_shared<DeviceLoop>("towline-copy")) {}

Copier::~Copier() {
  // The loop is stopped here, because a gate's callback could otherwise drop the last reference on
  // the loop's own thread.
  if (!loop_->inherited()) loop_->stop();
}

Transfer Copier::copy(const TensorSet& from, const TensorSet& into,
                      const std::optional<Event>& after) const {
  return copy(plan_copy(from.layout(), into.layout()), from.memory(), into.memory(), after);
}

Transfer Copier::copy(const Plan& plan, const Memory& from, const Memory& into,
                      const std::optional<Event>& after) const {
  into.note_write();
  if (!after && plan.nbytes() <= kLargestInline && !from.on_device() && !into.on_device()) {
    copy_now(plan, from, into);
    const Event ended;
    ended.set();
    return {ended, {}};
  }
  return start_copy(loop_, std::make_shared<LocalCopy>(from, into, plan), after);
}

Transfer Copier::run(std::function<void()> fill, const Memory& into,
                     const std::optional<Event>& after) const {
  return start_copy(loop_, std::make_shared<LocalCopy>(std::move(fill), into), after);
}

}  // namespace towline
