#include <utility>

#include <towline/transport/control/audit.hpp>
#include <towline/transport/initiator/connection.hpp>
#include <towline/transport/initiator/pipeline.hpp>
#include <towline/transport/initiator/reordering.hpp>

namespace towline {

Operation::Operation(std::shared_ptr<Connection> connection, std::shared_ptr<TransferSpec> order,
                     RunOptions options, Goal goal)
    : connection_(std::move(connection)),
      direction_(order->direction()),
      grant_(order->grant(), recycler()),
      options_(std::move(options)),
      goal_(goal),
      order_(std::move(order)) {}

void Operation::arm_deadline() {
  if (!options_.timeout) return;
  connection_->runtime().control().post([self = shared_from_this()] {
    if (const std::scoped_lock lock(self->mutex_); self->stage_ == Stage::kEnded) return;
    const Duration limit = self->options_.timeout.value_or(Duration{});
    const Status armed = attempt([&] {
      self->deadline_.emplace(self->connection_->runtime().control()).start(limit, [self, limit] {
        self->abort(
            Status::of(Code::kTimeout, "it did not finish within ", format_duration(limit)));
      });
    });
    if (!armed.ok()) self->abort(armed);
  });
}

void Operation::launch(std::shared_ptr<const Lease> lease) {
  std::unique_lock lock(mutex_);
  if (stage_ != Stage::kWaiting) return;
  stage_ = Stage::kBusy;
  lock.unlock();

  std::shared_ptr<const ReorderPlan> reorder;
  const Status planned = attempt([&] {
    TransferSpec::Planned made = order_->batch_for(*lease, *connection_);
    batch_ = std::move(made.batch);
    if (goal_ == Goal::kMove) reorder = std::move(made.reorder);
  });
  lease_ = std::move(lease);
  if (!planned.ok() || goal_ == Goal::kPlanOnly || batch_->plan.nbytes() == 0) {
    moved(planned);
    return;
  }
  const auto self = shared_from_this();
  const bool urgent = order_->is_urgent(batch_->plan.nbytes());
  if (batch_->passage) {
    const Status started = attempt([&] {
      pipeline_ = Pipeline::start(connection_, batch_, std::exchange(lease_, nullptr), urgent,
                                  [self](const Status& status) { self->moved(status); });
    });
    if (!started.ok()) moved(started);
  } else if (reorder) {
    start_reordering(std::move(reorder), urgent);
  } else {
    tiny_ = connection_->route().submit(self, urgent) == WakeScope::kTiny;
  }
  lock.lock();
  if (stage_ != Stage::kBusy || has_moved_) return;
  stage_ = Stage::kQueued;
  const Status aborted = aborted_;
  lock.unlock();
  if (!aborted.ok()) stop_moving(aborted);
}

void Operation::start_reordering(std::shared_ptr<const ReorderPlan> plan, bool urgent) {
  std::shared_ptr<Reordering> made;
  const Status status = attempt([&] {
    made = std::make_shared<Reordering>(
        connection_, batch_, plan, std::exchange(lease_, nullptr), urgent,
        [self = shared_from_this()](const Status& outcome) { self->moved(outcome); });
  });
  plan = nullptr;  // It holds local memory, and the transfer may end before this returns.
  reordering_ = made;
  made ? made->start() : moved(status);
}

void Operation::stop_moving(const Status& why) {
  if (reordering_) {
    if (const auto running = reordering_->lock()) running->stop(why);
  } else if (!pipeline_) {
    connection_->route().stop(shared_from_this(), why);
  } else if (const auto running = pipeline_->lock()) {
    running->stop(why);
  }
}

void Operation::moved(const Status& status) {
  lease_ = nullptr;
  std::unique_lock lock(mutex_);
  stage_ = Stage::kBusy;
  has_moved_ = true;
  if (!status.ok() || goal_ == Goal::kPlanOnly) {
    finish(std::move(lock), aborted_.ok() ? status : Status(aborted_));
    return;
  }
  lock.unlock();
  Runtime& runtime = connection_->runtime();
  const uint64_t bytes = batch_->plan.nbytes();
  (batch_->reads() ? runtime.counters().bytes_read : runtime.counters().bytes_written) += bytes;
  if (bytes == 0 || !order_->wants_checksum()) {
    if (leave_memory(options_.notice.has_value())) notify();
  } else {
    audit_later({*batch_, Plan::Cursor(batch_->plan), bytes});
  }
}

void Operation::audit_later(const SegmentCursor& rest) {
  if (!connection_->runtime().workers().post(
          [self = shared_from_this(), rest] { self->audit(rest); })) {
    finish(std::unique_lock(mutex_), {Code::kCancelled, "the agent was closed"});
  }
}

template <class Then>
void Operation::ask(MessageKind kind, const std::string& body, const Then& then) {
  const Status asked = attempt([&] {
    connection_->request(
        kind, body, [then](const Status& verdict, const std::string& /*body*/) { then(verdict); });
  });
  if (!asked.ok()) then(asked);
}

void Operation::audit(SegmentCursor rest) {
  const auto self = shared_from_this();
  std::string part;
  const Status summed = attempt([&] { part = next_audit(rest, *batch_); });
  std::unique_lock lock(mutex_);
  if (!summed.ok()) {
    finish(std::move(lock), summed);
    return;
  }
  const bool goes_on = !rest.done() && aborted_.ok();
  lock.unlock();
  if (goes_on) {
    ask(MessageKind::kAudit, part, [self](const Status& verdict) {
      if (!verdict.ok()) self->abort(verdict);
    });
    audit_later(rest);
    return;
  }
  if (!leave_memory(true)) return;
  // Verdicts come in order, so the last one's means that all were good, or that this has ended.
  ask(MessageKind::kAudit, part,
      [self](const Status& verdict) { verdict.ok() ? self->notify() : self->abort(verdict); });
}

bool Operation::leave_memory(bool more_to_do) {
  batch_ = nullptr;
  order_ = nullptr;
  std::unique_lock lock(mutex_);
  if (more_to_do && aborted_.ok()) {
    stage_ = Stage::kWaiting;
    return true;
  }
  finish(std::move(lock), more_to_do ? Status(aborted_) : Status());
  return false;
}

void Operation::notify() {
  std::unique_lock lock(mutex_);
  if (stage_ == Stage::kEnded || !options_.notice) {
    finish(std::move(lock), {});
    return;
  }
  // The owner may well revoke on seeing the notice, and that must not fail the transfer.
  notifying_ = true;
  lock.unlock();
  ask(MessageKind::kNotice, *options_.notice, [self = shared_from_this()](const Status& status) {
    self->finish(std::unique_lock(self->mutex_), status);
  });
}

void Operation::abort(const Status& why) {
  std::unique_lock lock(mutex_);
  if (stage_ == Stage::kWaiting) {
    finish(std::move(lock), why);
  } else if (stage_ != Stage::kEnded && aborted_.ok()) {
    aborted_ = why;
    const bool queued = stage_ == Stage::kQueued;
    lock.unlock();
    if (queued) stop_moving(why);
  }
}

void Operation::recall() {
  if (const std::scoped_lock lock(mutex_); notifying_) return;
  abort({Code::kRevoked, "the grant was revoked during the transfer"});
}

void Operation::request_stop() {
  if (!connection_->runtime().control().inherited()) abort({Code::kCancelled, "it was cancelled"});
}

void Operation::attend() {
  if (tiny_ && !connection_->runtime().control().inherited()) connection_->route().attend(ended_);
}

Status Operation::explain(const Status& failure) const try {
  const bool read = direction_ == Direction::kRead;
  return failure.within("cannot ", read ? "read " : "write ", quote(grant_),
                        read ? " from " : " to ", connection_->address());
} catch (const std::bad_alloc&) {
  return failure;
}

void Operation::finish(std::unique_lock<std::mutex> lock, const Status& status) {
  if (std::exchange(stage_, Stage::kEnded) == Stage::kEnded) return;
  lock.unlock();
  // Before the event, so that whoever waits may free or resize the tensors.
  batch_ = nullptr;
  order_ = nullptr;

  const auto self = shared_from_this();
  Runtime& runtime = connection_->runtime();
  if (options_.timeout) runtime.control().post([self] { self->deadline_.reset(); });
  Counters& counters = runtime.counters();
  if (goal_ == Goal::kMove) ++(status.ok() ? counters.transfers_done : counters.transfers_failed);
  ended_.set(status.ok() ? status : explain(status));
  connection_->retire(self);
}

}  // namespace towline
