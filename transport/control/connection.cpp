#include <utility>

#include <towline/common/codec.hpp>
#include <towline/common/log.hpp>
#include <towline/transport/control/connection.hpp>
#include <towline/transport/control/mailbox.hpp>

namespace towline {

std::shared_ptr<Connection> Connection::dial(const std::shared_ptr<Runtime>& runtime,
                                             const Address& address) {
  Authenticated dialed;
  attempt([&] { dialed = towline::dial(address, SessionId::kNone, runtime->options()); })
      .within(text("cannot connect to ", address.str()))
      .check();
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
      in_order_(runtime_->workers().make_strand()) {}

std::shared_ptr<Link> Connection::try_backend(const std::string& name) {
  return runtime_->backend(name).connect({
      .exchange =
          [&](const std::string& offer) {
            return ask(MessageKind::kLink, Encoder().put_string(name).put_string(offer).take());
          },
      .open_stream =
          [&] {
            Descriptor stream;
            attempt([&] {
              stream = towline::dial(remote_, session_, runtime_->options()).socket;
            }).check();
            return stream;
          },
      .on_failure =
          [weak = weak_from_this()](const Status& why) {
            if (const auto self = weak.lock()) self->close(why);
          },
  });
}

void Connection::establish_link() {
  std::string passed_over;
  bool surprising = false;
  Status failure;
  for (const std::string& name : runtime_->backend_names()) {
    std::shared_ptr<Link> link;
    try {
      link = try_backend(name);
    } catch (const Error&) {
      failure = Status::current();
      passed_over += text(passed_over.empty() ? "" : "; ", "no ", name, ": ", failure.message());
      // Neither side having the hardware, or the peer's choice of backend, needs no warning.
      surprising |= failure.code() != Code::kNotFound && failure.code() != Code::kMismatch;
      continue;
    }
    backend_ = name;
    route_ = text(name, ", ", link->describe());
    if (!passed_over.empty()) route_ += text(" (", passed_over, ")");
    if (surprising) warn(text("reaching ", address_, " over ", route_));

    std::unique_lock lock(mutex_);
    link_ = link;
    failure = closed_;
    lock.unlock();
    if (failure.ok()) return;
    link->close(failure);
    passed_over = failure.message();
    break;
  }
  const Code code = failure.code() == Code::kNotFound ? Code::kResource : failure.code();
  Status(code, passed_over).within(text("cannot connect to ", address_)).check();
}

bool Connection::is_open() const {
  if (runtime_->control().inherited()) return false;
  const std::scoped_lock lock(mutex_);
  return closed_.ok();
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

std::string Connection::ask(MessageKind kind, std::string body) {
  runtime_->check_process();
  const Event answered;
  const auto answer = std::make_shared<std::string>();
  request(kind, std::move(body), [this, answered, answer](const Status& status, std::string reply) {
    *answer = std::move(reply);
    answered.set(status.within(address_));
  });
  answered.wait();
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
  std::unique_lock lock(mutex_);
  const auto awaited = awaited_.extract(message.id);
  lock.unlock();
  if (!awaited) return;
  if (message.kind == MessageKind::kReply) {
    awaited.mapped()({}, std::move(message.body));
  } else {
    awaited.mapped()(message.refused_because(), {});
  }
}

std::shared_ptr<Operation> Connection::start(Operation::Request request) {
  runtime_->check_process();
  if (request.options.notice && request.options.notice->size() > Mailbox::kMaxNotice) {
    throw InvalidArgumentError("a notice holds at most ", format_bytes(Mailbox::kMaxNotice),
                               ", not ", request.options.notice->size(), " bytes");
  }
  const std::optional<Event> after = std::exchange(request.options.after, std::nullopt);
  auto operation = std::make_shared<Operation>(runtime_, address_, std::move(request));
  std::unique_lock lock(mutex_);
  const Status closed = closed_;
  if (closed.ok()) operations_.emplace(operation, GrantId{});
  lock.unlock();
  if (!closed.ok()) {
    operation->end(closed);
    return operation;
  }

  const auto self = weak_from_this();
  const std::weak_ptr<Operation> weak = operation;
  operation->ended().on_end([self, weak](const Status& /*outcome*/) {
    if (const auto live = self.lock()) live->retire(weak.lock());
  });
  operation->arm_deadline();
  if (!after || (after->done() && after->outcome().ok())) {
    resolve(operation);
    return operation;
  }
  // Through a worker: the gate may open on a thread that must not plan or register.
  after->on_end([self, weak](const Status& gate) {
    const auto connection = self.lock();
    const auto gated = weak.lock();
    if (!connection || !gated) return;
    connection->in_order_([=] {
      gate.ok() ? connection->resolve(gated) : gated->abort(gate.within("its `after` failed"));
    });
  });
  return operation;
}

void Connection::resolve(const OperationPtr& operation) {
  const std::string& name = operation->grant();
  std::unique_lock lock(mutex_);
  const auto live = operations_.find(operation);
  if (live == operations_.end()) return;
  if (const auto held = leases_.find(name); held != leases_.end()) {
    std::shared_ptr<const Lease> lease = held->second;
    const std::shared_ptr<Link> link = link_;
    live->second = lease->grant;
    lock.unlock();
    operation->launch(*link, std::move(lease),
                      [self = shared_from_this(), operation] { self->landed(operation); });
    return;
  }
  std::vector<OperationPtr>& waiting = opening_[name];
  waiting.push_back(operation);
  if (waiting.size() > 1) return;
  lock.unlock();
  request(MessageKind::kOpen, name,
          [self = shared_from_this(), name](Status status, const std::string& body) {
            self->opened(name, std::move(status), body);
          });
}

std::shared_ptr<const Lease> Connection::parse_lease(std::string_view body) {
  Decoder in(body);
  // From here on the owner has made a loan, so even a lease that fails to parse is released.
  const std::shared_ptr<Lease> lease(new Lease, [weak = weak_from_this()](Lease* spent) {
    const std::unique_ptr<Lease> owned(spent);
    // After a failure requests may still be in flight: the owner must fence, not take our word.
    if (const auto self = weak.lock(); self && self->is_open()) {
      self->channel_.send({MessageKind::kRelease, static_cast<uint64_t>(owned->grant)});
    }
  });
  lease->grant = in.get<GrantId>();
  lease->writable = in.get<uint8_t>() != 0;
  lease->layout = Layout::parse(in.get_string());
  lease->keys = link_->import_keys(in.get_string(), lease->layout.nbytes());
  return lease;
}

void Connection::opened(const std::string& name, Status status, std::string_view body) {
  std::shared_ptr<const Lease> lease;
  if (status.ok()) status = attempt([&] { lease = parse_lease(body); });
  std::unique_lock lock(mutex_);
  auto waiting = opening_.extract(name);
  if (!waiting) return;
  if (lease) leases_.emplace(name, lease);
  lock.unlock();

  // A refusal only answers the first. The grant may have been exposed before the others began.
  std::span<const OperationPtr> rest = waiting.mapped();
  if (!status.ok()) {
    rest.front()->abort(status);
    rest = rest.subspan(1);
  }
  for (const OperationPtr& operation : rest) {
    in_order_([self = shared_from_this(), operation] { self->resolve(operation); });
  }
}

void Connection::landed(const OperationPtr& operation) {
  const std::optional<std::string>& notice = operation->options().notice;
  if (!notice) {
    operation->end({});
    return;
  }
  {
    // The owner may well revoke on seeing the notice, and that must not fail the transfer.
    const std::scoped_lock lock(mutex_);
    if (const auto live = operations_.find(operation); live != operations_.end()) live->second = {};
  }
  request(
      MessageKind::kNotice, *notice,
      [operation](const Status& status, const std::string& /*body*/) { operation->end(status); });
}

void Connection::recall(GrantId grant) {
  std::shared_ptr<const Lease> lease;
  std::vector<OperationPtr> affected;
  {
    const std::scoped_lock lock(mutex_);
    std::erase_if(leases_, [&](const auto& held) {
      if (held.second->grant == grant) lease = held.second;
      return held.second->grant == grant;
    });
    for (const auto& [operation, used] : operations_) {
      if (used == grant) affected.push_back(operation);
    }
  }
  for (const OperationPtr& operation : affected) {
    operation->abort({Code::kRevoked, "the grant was revoked during the transfer"});
  }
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
  const auto link = link_;
  const auto operations = std::exchange(operations_, {});
  const auto awaited = std::exchange(awaited_, {});
  const auto leases = std::exchange(leases_, {});
  const auto opening = std::exchange(opening_, {});
  lock.unlock();

  channel_.close(why.message());
  if (link) link->close(why);
  for (const auto& [operation, grant] : operations) operation->abort(why);
  for (const auto& [id, on_reply] : awaited) on_reply(why, {});
}

}  // namespace towline
