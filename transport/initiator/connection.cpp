#include <utility>

#include <towline/common/background.hpp>
#include <towline/common/debug.hpp>
#include <towline/storage/layout/pinned_mapping.hpp>
#include <towline/transport/control/shared_buffers.hpp>
#include <towline/transport/initiator/connection.hpp>

namespace towline {

/// A lease that tells the target when it has been dropped.
struct Connection::ReleasingLease : Lease {
  ReleasingLease() = default;
  ReleasingLease(const ReleasingLease&) = delete;
  ReleasingLease& operator=(const ReleasingLease&) = delete;
  ~ReleasingLease() {
    if (const auto live = connection.lock())
      static_cast<void>(attempt([&] { live->end_lease(*this); }));
  }

  /// The connection is set only once the whole reply has been parsed.
  std::weak_ptr<Connection> connection;
};

std::shared_ptr<Connection> Connection::dial(const std::shared_ptr<Runtime>& runtime,
                                             const Address& address) {
  AuthenticatedSocket dialed;
  try {
    dialed = towline::dial(address, SessionId::kNone, runtime->options());
  } catch (const Error&) {
    Status::current().within(text("cannot connect to ", address.str())).check();
  }
  auto self = std::make_shared<Connection>(runtime, address.str(), std::move(dialed));
  self->channel_.start({[self](Message message) { self->handle(std::move(message)); },
                        [self](const Status& why) { self->close(why); }});
  return self;
}

Connection::Connection(std::shared_ptr<Runtime> runtime, std::string address,
                       AuthenticatedSocket dialed)
    : runtime_(std::move(runtime)),
      address_(std::move(address)),
      remote_(std::move(dialed.remote)),
      session_(dialed.session),
      channel_(runtime_->control(), std::move(dialed.socket), runtime_->options().peer_timeout),
      route_(*this, *runtime_),
      device_paths_(*this),
      staging_(*this),
      strand_(runtime_->workers().make_strand()) {}

Descriptor Connection::open_stream() const {
  return towline::dial(remote_, session_, runtime_->options()).socket;
}

Status Connection::closure() const {
  const std::scoped_lock lock(mutex_);
  return closed_;
}

void Connection::send_request(MessageKind kind, std::string body, OnReply on_reply) {
  std::unique_lock lock(mutex_);
  const Status refused = closed_.ok() ? Message::check_size(body.size()) : closed_;
  const uint64_t id = ++last_request_;
  if (refused.ok()) {
    pending_.emplace(id, PendingRequest{kind, std::move(on_reply)});
    lock.unlock();
    channel_.send({kind, id, std::move(body)});
  } else {
    lock.unlock();
    on_reply(refused, {});
  }
}

void Connection::handle(Message message) {
  if (message.kind == MessageKind::kRecall) {
    recall(GrantId{message.id});
    return;
  }
  const bool is_reply = message.kind == MessageKind::kReply;
  if (!is_reply && message.kind != MessageKind::kRefusal) {
    throw FormatError("message kind ", static_cast<uint32_t>(message.kind), " is unknown");
  }
  std::unique_lock lock(mutex_);
  const auto found = pending_.find(message.id);
  if (found == pending_.end()) return;
  Status status;
  if (message.truncated) {
    // A lease can be released by its id alone. Any other lost reply may stand for something that
    // the target keeps until the connection ends, so the connection is closed.
    const MessageKind asked = found->second.kind;
    if (is_reply && asked != MessageKind::kOpen && asked != MessageKind::kRing)
      throw std::bad_alloc();
    status = {Code::kResource, "out of memory"};
  } else if (!is_reply) {
    const Status parsed = attempt([&] { status = Status::parse(message.body); });
    if (!parsed.ok()) status = parsed;
  }
  const auto awaited = pending_.extract(found);
  lock.unlock();
  if (message.truncated && is_reply) decline_lease(message.body);
  awaited.mapped().on_reply(status, status.ok() ? std::move(message.body) : std::string());
}

Transfer Connection::start(std::shared_ptr<TransferSpec>&& spec, RunOptions options,
                           std::shared_ptr<const void> keeper, Operation::OperationGoal goal) {
  runtime_->check_process();
  if (options.notice && options.notice->size() > NoticeRequest::kMaxBytes) {
    throw InvalidArgumentError("a notice holds at most ", format_bytes(NoticeRequest::kMaxBytes),
                               ", not ", options.notice->size(), " bytes");
  }
  std::optional<Event> after = std::exchange(options.after, std::nullopt);
  if (goal == Operation::OperationGoal::kMove && spec->waits_for_streams()) {
    after = gate_for(spec->memory(), std::move(after));
  }
  const auto operation =
      make_recycled<Operation>(shared_from_this(), std::move(spec), std::move(options), goal);
  std::unique_lock lock(mutex_);
  Status refused = closed_;
  if (operations_.size() >= kMaxOperations) {
    refused = {Code::kResource, text(kMaxOperations, " transfers to it are under way already")};
  }
  if (refused.ok()) operations_[operation].operation = operation.get();
  lock.unlock();

  if (refused.ok()) {
    refused = attempt([&] {
      operation->arm_deadline();
      const bool open = !after || (after->done() && after->outcome().ok());
      if (!open) TOWLINE_TRACE(operation->trace_id, "waiting for its gate");
      open ? resolve(operation) : resolve_after(*after, operation);
    });
  }
  if (!refused.ok()) operation->abort(refused);
  return {operation->ended(), operation, std::move(keeper)};
}

void Connection::resolve_after(const Event& gate, const OperationPtr& operation) {
  // The operation resumes on a worker, because the gate may open on a thread that must not plan or
  // register.
  gate.on_end([self = weak_from_this(), weak = std::weak_ptr(operation)](const Status& outcome) {
    const auto connection = self.lock();
    const auto gated = weak.lock();
    if (!connection || !gated) return;
    connection->strand_([=] {
      outcome.ok() ? connection->resolve(gated)
                   : gated->abort(outcome.within("its `after` failed"));
    });
  });
}

void Connection::resolve(const OperationPtr& operation) {
  const Status status = attempt([&] { find_lease(operation); });
  if (!status.ok()) operation->abort(status);
}

void Connection::find_lease(const OperationPtr& operation) {
  std::unique_lock lock(mutex_);
  const auto live = operations_.find(operation);
  if (live == operations_.end()) return;
  if (const auto held = leases_.find(operation->grant()); held != leases_.end()) {
    std::shared_ptr<const Lease> lease = held->second.lease;
    if (const auto strays = operation->writes() ? lease->stray_writes.all_landed() : std::nullopt) {
      lock.unlock();
      TOWLINE_TRACE(operation->trace_id, "waiting for cancelled writes to the grant to land");
      resolve_after(*strays, operation);
      return;
    }
    held->second.users.push_back(live->second);
    lock.unlock();
    TOWLINE_TRACE(operation->trace_id, "holds a lease on grant ", number_of(lease->grant));
    operation->launch(std::move(lease));
    return;
  }
  TOWLINE_TRACE(operation->trace_id, "lease requested");
  const std::string name(operation->grant());
  std::list<OperationPtr> one{operation};
  std::list<OperationPtr>& waiting = opening_[name];
  waiting.splice(waiting.end(), one);
  if (waiting.size() > 1) return;
  lock.unlock();
  open(name, 1);
}

void Connection::open(const std::string& name, size_t waiters) {
  const Status asked = attempt([&] {
    request(OpenGrantRequest{route_.chosen_backend(), name},
            [self = shared_from_this(), name, waiters](Status status, const std::string& body) {
              self->opened(name, waiters, std::move(status), body);
            });
  });
  if (!asked.ok()) opened(name, waiters, asked, {});
}

void Connection::opened(const std::string& name, size_t waiters, Status status,
                        std::string_view body) {
  // A lease that cannot be listed is released here, before anyone can ask for the next.
  if (status.ok()) status = attempt([&] { list_lease(name, parse_lease(body)); });
  std::unique_lock lock(mutex_);
  const auto entry = opening_.find(name);
  if (entry == opening_.end()) return;
  // A refusal does not answer the operations that began after the request was sent, since the grant
  // may have been exposed in between.
  std::list<OperationPtr>& waiting = entry->second;
  std::list<OperationPtr> answered;
  answered.splice(
      answered.end(), waiting, waiting.begin(),
      status.ok() ? waiting.end() : std::next(waiting.begin(), static_cast<ptrdiff_t>(waiters)));
  const size_t later = waiting.size();
  if (later == 0) opening_.erase(entry);
  lock.unlock();

  if (later > 0) open(name, later);
  for (const OperationPtr& operation : answered) {
    if (status.ok()) {
      strand_([self = shared_from_this(), operation] { self->resolve(operation); });
    } else {
      operation->abort(status);
    }
  }
}

std::shared_ptr<const Lease> Connection::parse_lease(std::string_view body) try {
  const auto reply = decode<LeaseReply>(body);
  const auto lease = std::make_shared<ReleasingLease>();
  lease->grant = reply.grant;
  lease->writable = reply.writable;
  lease->layout = Layout::parse(reply.layout);
  const uint64_t size = lease->layout.nbytes();
  if (const auto& said = reply.reachability) {
    const auto buffers =
        said->buffers.empty() ? nullptr : std::make_shared<SharedBuffers>(said->buffers, size);
    lease->reachability =
        Reachability{printable(said->obstacle), buffers, said->on_gpu, said->fetches_writes};
  }
  if (!reply.reachability || reply.reachability->obstacle.empty()) {
    lease->keys = route_.link().import_keys(reply.keys, size);
    if (auto mapping = route_.link().shared_mapping(lease->keys)) {
      lease->pinned = std::make_shared<PinnedMapping>(std::move(mapping));
    }
  }
  lease->connection = weak_from_this();
  return lease;
} catch (const std::exception&) {
  decline_lease(body);
  throw;
}

std::shared_ptr<const Lease> Connection::held_lease(std::string_view name) const {
  const std::scoped_lock lock(mutex_);
  const auto held = leases_.find(name);
  return held == leases_.end() ? nullptr : held->second.lease;
}

void Connection::list_lease(const std::string& name, const std::shared_ptr<const Lease>& lease) {
  const std::scoped_lock lock(mutex_);
  if (!closed_.ok() || leases_.contains(name)) return;
  // Both entries are made before either is listed, so that neither is ever without the other.
  Leases made;
  made[name].lease = lease;
  const auto by_id = leases_by_id_.emplace(lease->grant, leases_.end());
  by_id->second = leases_.insert(made.extract(name)).position;
}

void Connection::recall(GrantId grant) {
  // The leases are dropped outside the lock, since dropping one sends its release.
  Leases ended;
  std::unique_lock lock(mutex_);
  while (const auto by_id = leases_by_id_.extract(grant)) {
    recalled_.splice(recalled_.end(), by_id.mapped()->second.users);
    ended.insert(leases_.extract(by_id.mapped()));
  }
  while (!recalled_.empty()) {
    OperationPtr operation = recalled_.front().operation->shared_from_this();
    recalled_.pop_front();
    lock.unlock();
    std::exchange(operation, nullptr)->recall();
    lock.lock();
  }
}

void Connection::decline_lease(std::string_view body) {
  const auto grant = decode<GrantId>(body);
  send_lease_message(MessageKind::kUnmapped, grant);
  send_lease_message(MessageKind::kRelease, grant);
}

void Connection::end_lease(const Lease& lease) {
  // Unmapping can wait for all of this side's GPU, so a revoke must not wait for it. Until the
  // target gets kUnmapped, it only keeps the buffers from being freed.
  if (const auto buffers = lease.reachability ? lease.reachability->buffers : nullptr) {
    const auto unmap = [weak = weak_from_this(), buffers, grant = lease.grant] {
      buffers->unmap();
      if (const auto live = weak.lock()) live->send_lease_message(MessageKind::kUnmapped, grant);
    };
    if (!buffers->is_mapped() || !attempt([&] { run_in_background(unmap); }).ok()) unmap();
  }
  send_lease_message(MessageKind::kRelease, lease.grant);
}

void Connection::send_lease_message(MessageKind kind, GrantId grant) {
  // After a failure, slices may still be in flight, so the target must fence this side and not rely
  // on a release.
  if (is_open()) channel_.send({kind, number_of(grant)});
}

void Connection::retire(const OperationPtr& operation) {
  std::unique_lock lock(mutex_);
  operations_.erase(operation);
  const bool unwanted = close_when_idle_;
  lock.unlock();
  if (unwanted) close_when_idle();
}

void Connection::close_when_idle() {
  if (runtime_->control().inherited()) return;
  std::unique_lock lock(mutex_);
  close_when_idle_ = true;
  const bool idle = operations_.empty();
  lock.unlock();
  if (idle) close({Code::kCancelled, "the connection was closed"});
}

void Connection::close(const Status& why) {
  if (runtime_->control().inherited()) return;
  std::unique_lock lock(mutex_);
  if (!closed_.ok()) return;
  closed_ = why;
  const auto operations = std::move(operations_);
  operations_.clear();
  const auto awaited = std::exchange(pending_, {});
  const auto leases = std::exchange(leases_, {});
  leases_by_id_.clear();
  recalled_.clear();
  const auto opening = std::exchange(opening_, {});
  lock.unlock();

  channel_.close(why.message());
  route_.close(why);
  staging_.close();
  for (ReorderBuffer& buffer : reorder_buffers_) buffer.close();
  for (const auto& [operation, user] : operations) operation->abort(why);
  for (const auto& request : awaited) {
    // A callback that throws must not leave the other requests waiting.
    static_cast<void>(attempt([&] { request.second.on_reply(why, {}); }));
  }
}

}  // namespace towline
