#include <atomic>
#include <utility>

#include <towline/common/debug.hpp>
#include <towline/transport/initiator/connection.hpp>
#include <towline/transport/initiator/pipeline.hpp>
#include <towline/transport/initiator/reordering.hpp>

namespace towline {
namespace {

/// The last id that the debug log gave to a transfer of this process.
std::atomic<uint64_t> last_trace_id = 0;

std::string describe_path(const std::optional<DevicePath>& path) {
  if (!path) return ", host memory";
  return text(path->is_mapped() ? ", mapped" : "", path->needs_nic ? ", GPUDirect" : "",
              path->staged_here ? ", staged here" : "",
              path->staged_there ? ", staged at the target" : "");
}

}  // namespace

Operation::Operation(std::shared_ptr<Connection> connection, std::shared_ptr<TransferSpec> spec,
                     RunOptions options, OperationGoal goal)
    : connection_(std::move(connection)),
      direction_(spec->direction()),
      grant_(spec->grant(), recycler()),
      options_(std::move(options)),
      goal_(goal),
      spec_(std::move(spec)) {
  if (!debug_log_is_on.load(std::memory_order_relaxed)) return;
  trace_id = ++last_trace_id;
  began_ = Clock::now();
  TOWLINE_TRACE(trace_id, goal == OperationGoal::kMove ? "submitted: " : "submitted for planning: ",
                describe());
}

std::string Operation::describe() const {
  return text(writes() ? "write " : "read ", quote(grant_), writes() ? " to " : " from ",
              connection_->address());
}

void Operation::arm_deadline() {
  if (!options_.timeout) return;
  connection_->runtime().control().post([self = shared_from_this()] {
    if (const std::scoped_lock lock(self->mutex_); self->phase_ == OperationPhase::kEnded) return;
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
  if (phase_ != OperationPhase::kWaiting) return;
  phase_ = OperationPhase::kBusy;
  lock.unlock();

  std::shared_ptr<const ReorderPlan> reorder;
  const Status planned = attempt([&] {
    TransferSpec::PlannedBatch made = spec_->batch_for(*lease, *connection_);
    batch_ = std::move(made.batch);
    if (goal_ == OperationGoal::kMove) reorder = std::move(made.reorder);
  });
  lease_ = std::move(lease);
  if (!planned.ok() || goal_ == OperationGoal::kPlanOnly || batch_->plan.nbytes() == 0) {
    moved(planned);
    return;
  }
  const bool urgent = spec_->is_urgent(batch_->plan.nbytes());
  TOWLINE_TRACE(trace_id, "planned: bytes ", batch_->plan.nbytes(), ", runs ",
                batch_->plan.runs().size(), urgent ? ", urgent" : ", bulk",
                reorder ? ", reordered" : "", describe_path(batch_->device_path));
  if (batch_->device_path) {
    const Status started = attempt([&] { make_split<Pipeline>(urgent)->start(); });
    if (!started.ok()) moved(started);
  } else if (reorder) {
    std::shared_ptr<Reordering> reordering;
    const Status made = attempt([&] { reordering = make_split<Reordering>(urgent); });
    // The plan holds local memory, so this function must not hold it when the transfer ends.
    if (!made.ok()) reorder = nullptr;
    made.ok() ? reordering->start(std::move(reorder)) : moved(made);
  } else {
    tiny_ = connection_->route().submit(shared_from_this(), urgent) == WakeScope::kTiny;
  }
  lock.lock();
  if (phase_ != OperationPhase::kBusy || has_moved_) return;
  phase_ = OperationPhase::kQueued;
  const Status aborted = aborted_;
  lock.unlock();
  if (!aborted.ok()) stop_moving(aborted);
}

template <class Split>
std::shared_ptr<Split> Operation::make_split(bool urgent) {
  auto made = std::make_shared<Split>(
      connection_, batch_, std::exchange(lease_, nullptr), urgent, trace_id,
      [self = shared_from_this()](const Status& outcome) { self->moved(outcome); });
  split_ = made;
  return made;
}

void Operation::stop_moving(const Status& why) {
  if (!split_) {
    connection_->route().stop(shared_from_this(), why);
  } else if (const auto running = split_->lock()) {
    running->stop(why);
  }
}

void Operation::moved(const Status& status) {
  lease_ = nullptr;
  std::unique_lock lock(mutex_);
  phase_ = OperationPhase::kBusy;
  has_moved_ = true;
  if (!status.ok() || goal_ == OperationGoal::kPlanOnly) {
    finish(std::move(lock), aborted_.ok() ? status : Status(aborted_));
    return;
  }
  lock.unlock();
  Runtime& runtime = connection_->runtime();
  const uint64_t bytes = batch_->plan.nbytes();
  TOWLINE_TRACE(trace_id, "landed: ", format_bytes(bytes));
  (batch_->reads() ? runtime.counters().bytes_read : runtime.counters().bytes_written) += bytes;
  if (bytes == 0 || !spec_->wants_checksum()) {
    if (release_memory(options_.notice.has_value())) notify();
  } else {
    checksum_later({*batch_, Plan::Cursor(batch_->plan), bytes});
  }
}

void Operation::checksum_later(const SegmentCursor& rest) {
  if (!connection_->runtime().workers().post(
          [self = shared_from_this(), rest] { self->checksum(rest); })) {
    finish(std::unique_lock(mutex_), {Code::kCancelled, "the agent was closed"});
  }
}

template <class Request, class Then>
void Operation::ask(const Request& request, const Then& then) {
  const Status asked = attempt([&] {
    connection_->request(request,
                         [then](const Status& reply, const std::string& /*body*/) { then(reply); });
  });
  if (!asked.ok()) then(asked);
}

void Operation::checksum(SegmentCursor rest) {
  const auto self = shared_from_this();
  ChecksumRequest part{};
  const Status summed = attempt([&] { part = ChecksumRequest::for_next_part(rest, *batch_); });
  std::unique_lock lock(mutex_);
  if (!summed.ok()) {
    finish(std::move(lock), summed);
    return;
  }
  const bool goes_on = !rest.done() && aborted_.ok();
  lock.unlock();
  TOWLINE_TRACE(trace_id, "asking the target to verify a checksum");
  if (goes_on) {
    ask(part, [self](const Status& reply) {
      if (!reply.ok()) self->abort(reply);
    });
    checksum_later(rest);
    return;
  }
  if (!release_memory(true)) return;
  // Replies come in order, so when the last arrives, all were good or the operation has already
  // ended.
  ask(part, [self](const Status& reply) { reply.ok() ? self->notify() : self->abort(reply); });
}

bool Operation::release_memory(bool more_to_do) {
  batch_ = nullptr;
  spec_ = nullptr;
  std::unique_lock lock(mutex_);
  if (more_to_do && aborted_.ok()) {
    phase_ = OperationPhase::kWaiting;
    return true;
  }
  finish(std::move(lock), more_to_do ? Status(aborted_) : Status());
  return false;
}

void Operation::notify() {
  std::unique_lock lock(mutex_);
  if (phase_ == OperationPhase::kEnded || !options_.notice) {
    finish(std::move(lock), {});
    return;
  }
  // The target may well revoke the grant on seeing the notice, and that must not fail the transfer.
  notifying_ = true;
  lock.unlock();
  TOWLINE_TRACE(trace_id, "sending the notice");
  ask(NoticeRequest{{*options_.notice}}, [self = shared_from_this()](const Status& status) {
    self->finish(std::unique_lock(self->mutex_), status);
  });
}

void Operation::abort(const Status& why) {
  std::unique_lock lock(mutex_);
  if (phase_ != OperationPhase::kEnded) TOWLINE_TRACE(trace_id, "stopping: ", why.message());
  if (phase_ == OperationPhase::kWaiting) {
    finish(std::move(lock), why);
  } else if (phase_ != OperationPhase::kEnded && aborted_.ok()) {
    aborted_ = why;
    const bool queued = phase_ == OperationPhase::kQueued;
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
  return failure.within("cannot ", describe());
} catch (const std::bad_alloc&) {
  return failure;
}

void Operation::finish(std::unique_lock<std::mutex> lock, const Status& status) {
  if (std::exchange(phase_, OperationPhase::kEnded) == OperationPhase::kEnded) return;
  lock.unlock();
  // The memory is dropped before the event ends, so that whoever waits may free or resize the
  // tensors.
  batch_ = nullptr;
  spec_ = nullptr;

  const auto self = shared_from_this();
  Runtime& runtime = connection_->runtime();
  if (options_.timeout) runtime.control().post([self] { self->deadline_.reset(); });
  Counters& counters = runtime.counters();
  if (goal_ == OperationGoal::kMove)
    ++(status.ok() ? counters.transfers_done : counters.transfers_failed);
  TOWLINE_TRACE(trace_id, "ended after ", (Clock::now() - began_) / std::chrono::microseconds(1),
                " us: ", status.ok() ? "ok" : "failed: " + status.message());
  ended_.set(status.ok() ? status : explain(status));
  connection_->retire(self);
}

}  // namespace towline
