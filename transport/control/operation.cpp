#include <utility>

#include <towline/storage/layout/planner.hpp>
#include <towline/transport/control/operation.hpp>

namespace towline {

Operation::Operation(std::shared_ptr<Runtime> runtime, std::string peer, Request request)
    : runtime_(std::move(runtime)),
      peer_(std::move(peer)),
      direction_(request.direction),
      grant_(std::move(request.grant)),
      options_(std::move(request.options)),
      local_(std::move(request.local)) {}

void Operation::arm_deadline() {
  if (!options_.timeout) return;
  runtime_->control().post([self = shared_from_this(), limit = *options_.timeout] {
    if (const std::scoped_lock lock(self->mutex_); self->stage_ == Stage::kEnded) return;
    self->deadline_.emplace(self->runtime_->control()).start(limit, [self, limit] {
      self->abort({Code::kTimeout, text("it did not finish within ", format_duration(limit))});
    });
  });
}

Plan Operation::plan(const Layout& local, const Lease& lease) {
  Rows rows{std::move(options_.remote_rows), std::move(options_.local_rows), options_.dim};
  if (direction_ == Direction::kRead) {
    return plan_copy(lease.layout, local, Wanted::kDestination, rows);
  }
  if (!lease.writable) throw AccessError("the grant is read-only (expose it as writable)");
  std::swap(rows.source, rows.destination);
  return plan_copy(local, lease.layout, Wanted::kSource, rows);
}

void Operation::launch(Link& link, std::shared_ptr<const Lease> lease, Task landed) {
  std::unique_lock lock(mutex_);
  if (stage_ != Stage::kWaiting) return;
  stage_ = Stage::kMoving;
  TensorSet local = std::exchange(local_, {});
  lock.unlock();

  Batch batch{direction_, local.memory(), std::move(lease), {}, {}};
  const Status planned = attempt([&] { batch.plan = plan(local.layout(), *batch.lease); });
  local = {};
  const uint64_t bytes = batch.plan.nbytes();
  batch.on_end = [self = shared_from_this(), bytes,
                  landed = std::move(landed)](const Status& status) {
    Counters& counters = self->runtime_->counters();
    const bool read = self->direction_ == Direction::kRead;
    if (status.ok()) (read ? counters.bytes_read : counters.bytes_written) += bytes;
    self->moved(status, landed);
  };
  if (!planned.ok() || bytes == 0) {
    batch.end(planned);
    return;
  }

  const Link::Cancel cancel = link.submit(std::move(batch));
  lock.lock();
  if (stage_ != Stage::kMoving) return;
  cancel_ = cancel;
  const Status aborted = aborted_;
  lock.unlock();
  if (!aborted.ok()) cancel(aborted);
}

void Operation::moved(const Status& status, const Task& landed) {
  std::unique_lock lock(mutex_);
  const Link::Cancel spent = std::exchange(cancel_, nullptr);
  if (!status.ok() || (options_.notice && !aborted_.ok())) {
    finish(std::move(lock), aborted_.ok() ? status : Status(aborted_));
    return;
  }
  stage_ = Stage::kWaiting;
  lock.unlock();
  landed();
}

void Operation::abort(Status why) {
  std::unique_lock lock(mutex_);
  if (stage_ != Stage::kMoving) {
    finish(std::move(lock), why);
  } else if (aborted_.ok()) {
    aborted_ = why;
    const Link::Cancel cancel = cancel_;
    lock.unlock();
    if (cancel) cancel(std::move(why));
  }
}

void Operation::end(const Status& status) { finish(std::unique_lock(mutex_), status); }

void Operation::finish(std::unique_lock<std::mutex> lock, const Status& status) {
  if (std::exchange(stage_, Stage::kEnded) == Stage::kEnded) return;
  TensorSet local = std::exchange(local_, {});
  lock.unlock();
  local = {};  // Before the event, so that whoever waits may free or resize the tensors.

  if (options_.timeout) {
    runtime_->control().post([self = shared_from_this()] { self->deadline_.reset(); });
  }
  Counters& counters = runtime_->counters();
  ++(status.ok() ? counters.transfers_done : counters.transfers_failed);
  const bool read = direction_ == Direction::kRead;
  ended_.set(status.ok() ? status
                         : status.within(text("cannot ", read ? "read " : "write ", quote(grant_),
                                              read ? " from " : " to ", peer_)));
}

}  // namespace towline
