#include <atomic>

#include <towline/storage/layout/planner.hpp>
#include <towline/transport/copier.hpp>
#include <towline/transport/loop.hpp>

namespace towline {
namespace {

/// Whoever claims it first, the copying thread or a canceller, ends it.
struct Copy final : Transfer::Work {
  Memory from;
  Memory into;
  Plan plan;
  Event ended;
  std::atomic<bool> claimed = false;
  std::atomic<bool> cancelled = false;

  Copy(const TensorSet& source, const TensorSet& destination)
      : from(source.memory()),
        into(destination.memory()),
        plan(plan_copy(source.layout(), destination.layout())) {}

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

  void run() {
    if (claimed.exchange(true)) return;
    Plan::Cursor cursor(plan);
    while (!cursor.done() && !cancelled) copy_pieces(cursor, from, into, 16 * kMiB);
    end(cursor.done() ? Status{} : cancellation());
  }
};

}  // namespace

Copier::Copier() : loop_(std::make_shared<Loop>("towline-copy")) {}

Copier::~Copier() {
  // Here, because a gate's callback could otherwise drop the last reference on the loop's thread.
  if (!loop_->inherited()) loop_->stop();
}

Transfer Copier::copy(const TensorSet& from, const TensorSet& into,
                      const std::optional<Event>& after) const {
  const auto copy = std::make_shared<Copy>(from, into);
  auto start = [copy, weak = std::weak_ptr(loop_)](const Status& gate) {
    const auto loop = weak.lock();
    const Task task = [copy, gate] { gate.ok() ? copy->run() : copy->abandon(gate); };
    if (!loop || !loop->post(task)) {
      copy->abandon({Code::kCancelled, "the copier has gone, or belongs to the parent process"});
    }
  };
  if (after) {
    after->on_end(std::move(start));
  } else {
    start({});
  }
  return {copy->ended, copy, copy};
}

}  // namespace towline
