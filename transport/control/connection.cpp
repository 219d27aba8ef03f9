#include <utility>

#include <towline/common/codec.hpp>
#include <towline/transport/control/connection.hpp>
#include <towline/transport/control/lease.hpp>
#include <towline/transport/control/mailbox.hpp>

namespace towline {

std::shared_ptr<Connection> Connection::dial(const std::shared_ptr<Runtime>& runtime,
                                             const Address& address) {
  Authenticated dialed;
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

Connection::Connection(std::shared_ptr<Runtime> runtime, std::string address, Authenticated dialed)
    : runtime_(std::move(runtime)),
      address_(std::move(address)),
      remote_(std::move(dialed.remote)),
      session_(dialed.session),
      channel_(runtime_->control(), std::move(dialed.socket), runtime_->options().peer_timeout),
      route_(*this, *runtime_),
      passages_(*this),
      staging_(*this),
      in_order_(runtime_->workers().make_strand()) {}

Descriptor Connection::open_stream() const {
  return towline::dial(remote_, session_, runtime_->options()).socket;
}

bool Connection::is_open() const {
  if (runtime_->control().inherited()) return false;
  const std::scoped_lock lock(mutex_);
  return closed_.ok();
}

Status Connection::closure() const {
  const std::scoped_lock lock(mutex_);
  return closed_;
}

void Connection::request(MessageKind kind, std::string body, OnReply on_reply) {
  std::unique_lock lock(mutex_);
  const Status refused = closed_.ok() ? Message::check_size(body.size()) : closed_;
  const uint64_t id = ++last_request_;
  if (refused.ok()) {
    awaited_.emplace(id, std::move(on_reply));
    lock.unlock();
    channel_.send({kind, id, std::move(body)});
  } else {
    lock.unlock();
    on_reply(refused, {});
  }
}

Event Connection::ask_later(MessageKind kind, std::string body,
                            std::shared_ptr<std::string> answer) {
  runtime_->check_process();
  const Event answered;
  request(kind, std::move(body),
          [this, answered, answer = std::move(answer)](const Status& status, std::string reply) {
            if (answer) *answer = std::move(reply);
            answered.set(status.within(address_));
          });
  return answered.read_only();
}

std::string Connection::ask(MessageKind kind, std::string body) {
  const auto answer = std::make_shared<std::string>();
  ask_later(kind, std::move(body), answer).wait();
  return std::move(*answer);
}

void Connection::handle(Message message) {
  if (message.kind == MessageKind::kRecall) {
    recall(GrantId{message.id});
    return;
  }
  if (message.kind != MessageKind::kReply && message.kind != MessageKind::kRefusal) {
    throw FormatError("message kind ", static_cast<uint32_t>(message.kind), " is unknown");
  }
  const Status status =
      message.kind == MessageKind::kReply ? Status() : Status::parse(message.body);
  std::unique_lock lock(mutex_);
  const auto awaited = awaited_.extract(message.id);
  lock.unlock();
  if (awaited) awaited.mapped()(status, status.ok() ? std::move(message.body) : std::string());
}

Transfer Connection::start(std::shared_ptr<Order>&& order, RunOptions options,
                           std::shared_ptr<const void> keeper, Operation::Goal goal) {
  runtime_->check_process();
  if (options.notice && options.notice->size() > Mailbox::kMaxNotice) {
    throw InvalidArgumentError("a notice holds at most ", format_bytes(Mailbox::kMaxNotice),
                               ", not ", options.notice->size(), " bytes");
  }
  std::optional<Event> after = std::exchange(options.after, std::nullopt);
  if (goal == Operation::Goal::kMove && order->waits_for_streams()) {
    after = gate_for(order->memory(), std::move(after));
  }
  const auto operation =
      make_recycled<Operation>(shared_from_this(), std::move(order), std::move(options), goal);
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
      open ? resolve(operation) : resolve_after(*after, operation);
    });
  }
  if (!refused.ok()) operation->abort(refused);
  return {operation->ended(), operation, std::move(keeper)};
}

void Connection::resolve_after(const Event& gate, const OperationPtr& operation) {
  // Through a worker: the gate may open on a thread that must not plan or register.
  gate.on_end([self = weak_from_this(), weak = std::weak_ptr(operation)](const Status& outcome) {
    const auto connection = self.lock();
    const auto gated = weak.lock();
    if (!connection || !gated) return;
    connection->in_order_([=] {
      outcome.ok() ? connection->resolve(gated)
                   : gated->abort(outcome.within("its `after` failed"));
    });
  });
}

void Connection::resolve(const OperationPtr& operation) {
  if (const Status status = attempt([&] { find_lease(operation); }); !status.ok()) {
    operation->abort(status);
  }
}

void Connection::find_lease(const OperationPtr& operation) {
  std::unique_lock lock(mutex_);
  const auto live = operations_.find(operation);
  if (live == operations_.end()) return;
  if (const auto held = leases_.find(operation->grant()); held != leases_.end()) {
    std::shared_ptr<const Lease> lease = held->second.lease;
    if (const auto strays = operation->writes() ? lease->stray_writes.end() : std::nullopt) {
      lock.unlock();
      resolve_after(*strays, operation);
      return;
    }
    held->second.users.push_back(live->second);
    lock.unlock();
    operation->launch(std::move(lease));
    return;
  }
  const std::string name(operation->grant());
  std::vector<OperationPtr>& waiting = opening_[name];
  waiting.push_back(operation);
  if (waiting.size() > 1) return;
  lock.unlock();
  open(name, 1);
}

void Connection::open(const std::string& name, size_t askers) {
  const Status asked = attempt([&] {
    request(MessageKind::kOpen,
            Encoder().put_string(route_.chosen_backend()).put_string(name).take(),
            [self = shared_from_this(), name, askers](Status status, const std::string& body) {
              self->opened(name, askers, std::move(status), body);
            });
  });
  if (!asked.ok() && !attempt([&] { opened(name, askers, asked, {}); }).ok()) close(asked);
}

void Connection::tell(MessageKind kind, GrantId grant) {
  // After a failure requests may still be in flight: the owner must fence, not take our word.
  if (is_open()) channel_.send({kind, static_cast<uint64_t>(grant)});
}

void Connection::opened(const std::string& name, size_t askers, Status status,
                        std::string_view body) {
  std::shared_ptr<const Lease> lease;
  if (status.ok()) status = attempt([&] { lease = parse_lease(*this, body); });
  std::unique_lock lock(mutex_);
  auto entry = opening_.extract(name);
  if (!entry) return;
  std::vector<OperationPtr> answered = std::move(entry.mapped());
  // A refusal does not answer those that began after the question: the grant may be newer than it.
  const size_t later = status.ok() ? 0 : answered.size() - askers;
  if (later > 0)
    opening_[name].assign(answered.begin() + std::ssize(answered) - later, answered.end());
  if (status.ok() && !leases_.contains(name)) {
    // Both entries are made before either is listed, so that neither is ever without the other.
    Leases made;
    made[name].lease = lease;
    const auto by_id = leases_by_id_.emplace(lease->grant, leases_.end());
    by_id->second = leases_.insert(made.extract(name)).position;
  }
  lock.unlock();

  if (later > 0) open(name, later);
  for (const OperationPtr& operation : std::span(answered).first(answered.size() - later)) {
    if (status.ok()) {
      in_order_([self = shared_from_this(), operation] { self->resolve(operation); });
    } else {
      operation->abort(status);
    }
  }
}

void Connection::recall(GrantId grant) {
  // Dropped outside the lock, since that sends the release.
  std::vector<std::shared_ptr<const Lease>> recalled;
  std::vector<OperationPtr> affected;
  {
    const std::scoped_lock lock(mutex_);
    while (const auto by_id = leases_by_id_.extract(grant)) {
      const HeldLease& held = by_id.mapped()->second;
      recalled.push_back(held.lease);
      for (const LeaseUser& user : held.users)
        affected.push_back(user.operation->shared_from_this());
      leases_.erase(by_id.mapped());
    }
  }
  for (const OperationPtr& operation : affected) operation->recall();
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
  const auto awaited = std::exchange(awaited_, {});
  const auto leases = std::exchange(leases_, {});
  leases_by_id_.clear();
  const auto opening = std::exchange(opening_, {});
  lock.unlock();

  channel_.close(why.message());
  route_.close(why);
  staging_.close();
  for (ReorderBuffer& buffer : reorder_buffers_) buffer.close();
  for (const auto& [operation, user] : operations) operation->abort(why);
  for (const auto& request : awaited) {
    // One that throws must not leave the others waiting.
    static_cast<void>(attempt([&] { request.second(why, {}); }));
  }
}

}  // namespace towline
