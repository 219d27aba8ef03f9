#include <utility>

#include <towline/common/codec.hpp>
#include <towline/transport/control/session.hpp>

namespace towline {

/// The grants that the peer holds. Backend threads look them up, hence the lock.
class Session::Loans {
 public:
  std::shared_ptr<const Loan> find(GrantId grant) {
    const std::scoped_lock lock(mutex_);
    const auto found = loans_.find(grant);
    return found == loans_.end() ? nullptr : found->second;
  }

  /// Lends a grant, or takes it back when `loan` is null.
  void set(GrantId grant, std::shared_ptr<const Loan> loan) {
    const std::scoped_lock lock(mutex_);
    loans_[grant].swap(loan);
    if (!loans_[grant]) loans_.erase(grant);
  }

  void clear() {
    std::map<GrantId, std::shared_ptr<const Loan>> loans;
    const std::scoped_lock lock(mutex_);
    loans.swap(loans_);
  }

 private:
  std::mutex mutex_;
  std::map<GrantId, std::shared_ptr<const Loan>> loans_;
};

Session::Session(Server& server, SessionId id, Descriptor socket)
    : server_(server),
      id_(id),
      channel_(server.runtime().control(), std::move(socket),
               server.runtime().options().peer_timeout),
      loans_(std::make_shared<Loans>()),
      in_order_(server.runtime().workers().make_strand()) {}

void Session::start() {
  const auto self = shared_from_this();
  channel_.start({[self](Message message) { self->handle(std::move(message)); },
                  [self](const Status& why) { self->close(why.message()); }});
}

void Session::adopt(Descriptor stream) {
  if (inlet_) inlet_->adopt(std::move(stream));
}

void Session::recall(GrantId grant) {
  if (loans_->find(grant)) channel_.send({MessageKind::kRecall, static_cast<uint64_t>(grant)});
}

void Session::close(const std::string& reason) {
  if (std::exchange(closed_, true)) return;
  channel_.close(reason);
  inlet_.reset();  // The fence comes before the loans go back.
  loans_->clear();
  in_order_([self = shared_from_this()] { self->services_.clear(); });
  server_.forget(id_);
}

void Session::handle(Message message) {
  if (closed_) return;
  const uint64_t id = message.id;
  const Status status = attempt([&] {
    switch (message.kind) {
      case MessageKind::kLink:
        link(message);
        break;
      case MessageKind::kOpen:
        open(message);
        break;
      case MessageKind::kNotice:
        server_.mailbox().put(std::move(message.body));
        reply(id, {});
        break;
      case MessageKind::kCall:
        call(std::move(message));
        break;
      case MessageKind::kRelease:
        loans_->set(GrantId{id}, nullptr);
        break;
      default:
        throw FormatError("message kind ", static_cast<uint32_t>(message.kind), " is unknown");
    }
  });
  if (!status.ok()) reply(id, status);
}

void Session::reply(uint64_t id, const Status& status, std::string body) {
  const Status outcome = status.ok() ? Message::check_size(body.size()) : status;
  channel_.send(outcome.ok() ? Message{MessageKind::kReply, id, std::move(body)}
                             : Message::refusal(id, outcome));
}

void Session::answer_later(uint64_t id, std::function<Finish()> work) {
  Runtime& runtime = server_.runtime();
  runtime.workers().post([&runtime, self = shared_from_this(), id, work = std::move(work)] {
    Finish finish;
    const Status prepared = attempt([&] { finish = work(); });
    runtime.control().post([self, id, prepared, finish = std::move(finish)] {
      if (self->closed_) return;
      std::string body;
      const Status status = prepared.ok() ? attempt([&] { body = finish(); }) : prepared;
      self->reply(id, status, std::move(body));
    });
  });
}

void Session::link(const Message& request) {
  Decoder in(request.body);
  const std::string name(in.get_string());
  const auto on_failure = [&control = server_.runtime().control(),
                           weak = weak_from_this()](const Status& why) {
    control.post([weak, why] {
      if (const auto self = weak.lock()) self->close(why.message());
    });
  };
  const InletSetup setup{std::string(in.get_string()),
                         [loans = loans_](GrantId grant) { return loans->find(grant); },
                         on_failure};
  answer_later(request.id, [this, name, setup]() -> Finish {
    Backend* backend = &server_.runtime().backend(name);
    const auto inlet = std::make_shared<std::unique_ptr<Inlet>>(backend->accept(setup));
    return [this, backend, inlet] {
      backend_ = backend;
      inlet_ = std::move(*inlet);
      return inlet_->answer();
    };
  });
}

void Session::open(const Message& request) {
  if (backend_ == nullptr) throw FormatError("a grant was opened before a backend was agreed");
  const std::shared_ptr<Exposure> exposure = server_.find_grant(request.body);
  const auto revoked = [exposure] {
    return NotFoundError("it has just revoked ", quote(exposure->name()));
  };
  answer_later(request.id, [this, exposure, revoked, backend = backend_]() -> Finish {
    const std::optional<TensorSet> tensors = exposure->tensors();
    if (!tensors) throw revoked();
    Export exported = backend->export_memory(tensors->memory(), exposure->writable());
    Encoder out;
    out.put(exposure->id()).put(static_cast<uint8_t>(exposure->writable()));
    out.put_string(tensors->layout().serialize()).put_string(exported.keys);
    // Lent only now, so that a lease is either refused here or recalled after this reply.
    return [this, exposure, revoked, hold = std::move(exported.hold), body = out.take()] {
      Message::check_size(body.size()).check();
      auto loan = exposure->lend(id_, hold);
      if (!loan) throw revoked();
      loans_->set(exposure->id(), std::move(loan));
      return body;
    };
  });
}

void Session::call(Message request) {
  in_order_([self = shared_from_this(), request = std::move(request)] {
    std::string answer;
    const Status status = attempt([&] {
      Decoder in(request.body);
      const std::string_view name = in.get_string();
      auto found = self->services_.find(name);
      if (found == self->services_.end()) {
        found = self->services_.emplace(name, self->server_.make_service(name)).first;
      }
      answer = found->second->answer(in.get_string());
    });
    self->reply(request.id, status, std::move(answer));
  });
}

}  // namespace towline
