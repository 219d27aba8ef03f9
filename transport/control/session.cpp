#include <utility>

#include <towline/common/codec.hpp>
#include <towline/transport/control/audit.hpp>
#include <towline/transport/control/session.hpp>

namespace towline {

/// Backend threads look loans up, hence the lock.
class Session::LoanTable final : public Loans {
 public:
  std::shared_ptr<const Loan> find(GrantId grant) override {
    const std::scoped_lock lock(mutex_);
    const auto found = loans_.find(grant);
    return found == loans_.end() ? nullptr : found->second;
  }

  std::vector<std::shared_ptr<const Loan>> all() override {
    std::vector<std::shared_ptr<const Loan>> listed;
    const std::scoped_lock lock(mutex_);
    listed.reserve(loans_.size());
    for (const auto& [grant, loan] : loans_) listed.push_back(loan);
    return listed;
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
      loans_(std::make_shared<LoanTable>()),
      requests_(server.runtime().workers().make_strand()),
      calls_(server.runtime().workers().make_strand()) {}

void Session::start() {
  const auto self = shared_from_this();
  channel_.start({[self](Message message) { self->handle(std::move(message)); },
                  [self](const Status& why) { self->close(why.message()); }});
}

void Session::adopt(Descriptor stream) {
  for (const auto& [slot, inlet] : inlets_) {
    if (stream) inlet->adopt(stream);
  }
}

void Session::recall(GrantId grant) {
  if (loans_->find(grant)) channel_.send({MessageKind::kRecall, static_cast<uint64_t>(grant)});
}

void Session::close(const std::string& reason) {
  if (closed_.exchange(true)) return;
  channel_.close(reason);
  inlets_.clear();  // The fence comes before the loans go back.
  loans_->clear();
  calls_([self = shared_from_this()] { self->services_.clear(); });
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
      case MessageKind::kFence:
        fence(message);
        break;
      case MessageKind::kAudit:
        audit(message);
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
                             : Message{MessageKind::kRefusal, id, outcome.serialize()});
}

std::shared_ptr<void> Session::admit(const Message& request) {
  constexpr uint64_t kOverhead = 512;
  const uint64_t cost = kOverhead + request.body.size();
  if (unanswered_bytes_ + cost > Message::kMaxQueued) {
    throw ResourceError("over ", format_bytes(Message::kMaxQueued),
                        " of this side's requests await an answer");
  }
  unanswered_bytes_ += cost;
  return {nullptr, [self = shared_from_this(), cost](void*) { self->unanswered_bytes_ -= cost; }};
}

void Session::answer_later(const Message& request, std::function<Finish()> work) {
  Runtime& runtime = server_.runtime();
  requests_([&runtime, self = shared_from_this(), id = request.id, admitted = admit(request),
             work = std::move(work)] {
    if (self->closed_) return;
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
  const auto slot = in.get<uint32_t>();
  if (slot >= LinkSetup::kSlots) throw FormatError("a link has ", LinkSetup::kSlots, " slots");
  const auto on_failure = [&control = server_.runtime().control(),
                           weak = weak_from_this()](const Status& why) {
    control.post([weak, why] {
      if (const auto self = weak.lock()) self->close(why.message());
    });
  };
  const InletSetup setup{slot, std::string(in.get_string()), loans_, on_failure};
  answer_later(request, [this, name, setup]() -> Finish {
    const auto made =
        std::make_shared<std::unique_ptr<Inlet>>(server_.runtime().backend(name).accept(setup));
    return [this, key = std::pair(name, setup.slot), made] {
      return (inlets_[key] = std::move(*made))->answer();
    };
  });
}

void Session::fence(const Message& request) {
  Decoder in(request.body);
  const std::string name(in.get_string());
  inlets_.erase({name, in.get<uint32_t>()});
  reply(request.id, {});
}

void Session::open(const Message& request) {
  Decoder in(request.body);
  const std::string backend(in.get_string());
  const std::shared_ptr<Exposure> exposure = server_.find_grant(in.get_string());
  const auto revoked = [exposure] {
    return NotFoundError("it has just revoked ", quote(exposure->name()));
  };
  answer_later(request, [this, exposure, revoked, backend]() -> Finish {
    const std::optional<TensorSet> tensors = exposure->tensors();
    if (!tensors) throw revoked();
    Export exported =
        server_.runtime().backend(backend).export_memory(tensors->memory(), exposure->writable());
    Encoder head;
    head.put(exposure->id()).put(static_cast<uint8_t>(exposure->writable()));
    head.put_string(tensors->layout().serialize());
    // Lent only now, so that a lease is either refused here or recalled after this reply.
    return [this, exposure, revoked, backend, lent = std::move(exported),
            body = head.take()]() mutable {
      constexpr uint64_t kSlack = kKiB;  // For the keys' length, and what an inlet adds to them.
      Message::check_size(body.size() + lent.keys.size() + kSlack).check();
      auto loan = exposure->lend(id_, lent.hold);
      if (!loan) throw revoked();
      loans_->set(exposure->id(), std::move(loan));
      if (const auto first = inlets_.find({backend, 0}); first != inlets_.end()) {
        first->second->announce(lent);
      }
      return std::move(body) + Encoder().put_string(lent.keys).take();
    };
  });
}

void Session::audit(const Message& request) {
  answer_later(request, [this, body = request.body]() -> Finish {
    Decoder in(body);
    const std::shared_ptr<const Loan> loan = loans_->find(in.get<GrantId>());
    if (!loan) throw RevokedError("the grant was revoked before its checksum was taken");
    check_audit(in, loan->memory);
    return [] { return std::string(); };
  });
}

void Session::call(Message request) {
  std::shared_ptr<void> admitted = admit(request);
  calls_([self = shared_from_this(), request = std::move(request), admitted] {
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
