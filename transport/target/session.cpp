#include <utility>

#include <towline/common/codec.hpp>
#include <towline/transport/control/audit.hpp>
#include <towline/transport/control/stage_request.hpp>
#include <towline/transport/target/lease_offer.hpp>
#include <towline/transport/target/session.hpp>
#include <towline/transport/target/session_ring.hpp>

namespace towline {

/// Backend threads look loans up, hence the lock.
class Session::LeaseTable final : public TargetLeases {
  struct Lent {
    std::shared_ptr<const TargetLease> loan;
    /// A peer's release of one lease can arrive after it has been given the next.
    uint64_t leases = 0;
  };

 public:
  std::shared_ptr<const TargetLease> find(GrantId grant) override {
    const std::scoped_lock lock(mutex_);
    const auto found = loans_.find(grant);
    return found == loans_.end() ? nullptr : found->second.loan;
  }

  std::pmr::vector<std::shared_ptr<const TargetLease>> all() override {
    std::pmr::vector<std::shared_ptr<const TargetLease>> listed(reserve());
    const std::scoped_lock lock(mutex_);
    listed.reserve(loans_.size());
    for (const auto& [grant, lent] : loans_) listed.push_back(lent.loan);
    return listed;
  }

  void lend(GrantId grant, std::shared_ptr<const TargetLease> loan) {
    const std::scoped_lock lock(mutex_);
    Lent& lent = loans_[grant];
    lent.loan.swap(loan);
    ++lent.leases;
  }

  void release(GrantId grant) {
    std::shared_ptr<const TargetLease> ended;
    const std::scoped_lock lock(mutex_);
    const auto found = loans_.find(grant);
    if (found == loans_.end() || --found->second.leases > 0) return;
    ended = std::move(found->second.loan);
    loans_.erase(found);
  }

  void clear() {
    std::map<GrantId, Lent> loans;
    const std::scoped_lock lock(mutex_);
    loans.swap(loans_);
  }

 private:
  std::mutex mutex_;
  std::map<GrantId, Lent> loans_;
};

Session::Session(Server& server, SessionId id, Descriptor socket, bool reader)
    : server_(server),
      id_(id),
      reader_(reader),
      channel_(server.runtime().control(), std::move(socket),
               server.runtime().options().peer_timeout),
      loans_(std::make_shared<LeaseTable>()),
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
  deferred_.clear();
  while (!mappable_.empty()) let_go(mappable_.begin()->first);
  calls_([self = shared_from_this()] {
    self->deferred_calls_.clear();
    self->services_.clear();
  });
  server_.forget(id_);
}

void Session::handle(Message message) {
  if (closed_) return;
  const uint64_t id = message.id;
  const Status status = attempt([&] {
    if (message.cut_short) throw std::bad_alloc();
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
      case MessageKind::kRing:
        open_ring(message);
        break;
      case MessageKind::kStage:
        stage(message);
        break;
      case MessageKind::kNotice:
        if (reader_) throw AccessError("the readers' token cannot leave a notice");
        for (Device* device : written_by_nic_) device->flush_nic_writes();
        server_.mailbox().put(std::move(message.body));
        reply(id, {});
        break;
      case MessageKind::kCall:
        call(std::move(message));
        break;
      case MessageKind::kRelease:
        loans_->release(GrantId{id});
        break;
      case MessageKind::kUnmapped:
        let_go(GrantId{id});
        break;
      default:
        throw FormatError("message kind ", static_cast<uint32_t>(message.kind), " is unknown");
    }
  });
  if (!status.ok()) reply(id, status);
}

void Session::reply(uint64_t id, const Status& status, std::string body) {
  const Status sent = attempt([&] {
    const Status outcome = status.ok() ? Message::check_size(body.size()) : status;
    channel_.send(outcome.ok() ? Message{MessageKind::kReply, id, std::move(body)}
                               : Message{MessageKind::kRefusal, id, outcome.serialize()});
  });
  if (sent.ok()) return;
  // The peer would wait for an answer for as long as the heartbeats go on. This one is short enough
  // to need no allocation.
  const Status shortage(Code::kResource, "out of memory");
  const Status refused =
      attempt([&] { channel_.send({MessageKind::kRefusal, id, shortage.serialize()}); });
  if (!refused.ok()) channel_.close(refused.message());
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
  requests_(answering(request, std::move(work)));
}

void Session::answer_after(const Event& ready, const Message& request,
                           std::function<Finish()> work) {
  const Task resume = [weak = weak_from_this(), number = ++last_deferred_] {
    const auto self = weak.lock();
    if (!self) return;
    if (const auto found = self->deferred_.extract(number)) self->requests_(found.mapped());
  };
  ready.on_end([weak = server_.weak_runtime(), resume](const Status& /*outcome*/) {
    if (const auto runtime = weak.lock()) runtime->control().post(resume);
  });
  deferred_.emplace(last_deferred_, answering(request, std::move(work)));
}

Task Session::answering(const Message& request, std::function<Finish()> work) {
  Runtime& runtime = server_.runtime();
  return [&runtime, self = shared_from_this(), id = request.id, admitted = admit(request),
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
  };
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
  const TargetEndpointSetup setup{slot, std::string(in.get_string()), loans_, on_failure};
  answer_later(request, [this, name, setup]() -> Finish {
    const auto made = std::make_shared<std::unique_ptr<TargetEndpoint>>(
        server_.runtime().backend(name).accept(setup));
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
  if (reader_ && exposure->writable()) {
    throw AccessError("the readers' token cannot open the writable grant ",
                      quote(exposure->name()));
  }
  const auto work = [this, exposure, backend] { return offer(exposure, backend); };
  const std::optional<Event>& ready = exposure->ready();
  ready && !ready->done() ? answer_after(*ready, request, work) : answer_later(request, work);
}

Session::Finish Session::offer(const std::shared_ptr<Exposure>& exposure,
                               const std::string& backend) {
  const auto revoked = [exposure] {
    return NotFoundError("it has just revoked ", quote(exposure->name()));
  };
  if (const std::optional<Event>& ready = exposure->ready()) ready->outcome().check();
  const std::optional<Exposure::Contents> contents = exposure->contents();
  if (!contents) throw revoked();
  const Layout& layout = contents->tensors.layout();
  const Memory& memory = contents->tensors.memory();
  const GrantedMemory granted{
      memory, exposure->writable(), Footprint::of(layout, memory.size()),
      server_.runtime().keys_outlive_grants() ? nullptr : contents->lifetime};
  LeaseOffer made(server_.runtime(), backend, exposure->id(), layout, granted);
  // Lent only now, so that a lease is either refused here or recalled after this reply.
  return [this, exposure, revoked, backend, footprint = granted.footprint,
          made = std::move(made)]() mutable {
    Message::check_size(made.size()).check();
    auto loan = exposure->lend(id_, footprint, made.exported ? made.exported->hold : std::any());
    if (!loan) throw revoked();
    if (made.exported && loan->writable) {
      written_by_nic_.insert(loan->memory.devices().begin(), loan->memory.devices().end());
    }
    const auto first = inlets_.find({backend, 0});
    if (made.exported && first != inlets_.end()) first->second->announce(*made.exported);
    std::string lease = made.serialize();
    decltype(mappable_) mappable;
    if (!made.mappable.empty()) mappable.emplace(exposure->id(), std::move(made.mappable));
    // Nothing fails after this, since a peer that is refused never releases the loan.
    loans_->lend(exposure->id(), std::move(loan));
    mappable_.merge(mappable);
    return lease;
  };
}

void Session::let_go(GrantId unmapped) {
  auto found = mappable_.extract(unmapped);
  if (!found) return;
  server_.runtime().workers().post(
      [buffers = std::move(found.mapped())]() mutable { buffers.clear(); });
}

void Session::open_ring(const Message& request) {
  Decoder in(request.body);
  const std::string backend(in.get_string());
  const std::shared_ptr<const TargetLease> loan = loans_->find(in.get<GrantId>());
  if (!loan || !loan->may_be_staged()) throw NotFoundError("no such grant needs a ring");
  const auto check_ringless = [this] {
    if (loans_->find(ring_)) throw AccessError("this side has a ring already");
  };
  check_ringless();
  Device* device = loan->memory.on_device() ? loan->memory.devices().front() : nullptr;
  answer_later(request, [this, backend, device, check_ringless]() -> Finish {
    const auto pages = std::make_shared<SessionRing>(device);
    const std::shared_ptr<Exposure> ring = server_.expose_unnamed(pages->memory());
    return [this, check_ringless, pages, id = ring->id(), lend = offer(ring, backend)] {
      check_ringless();
      std::string lease = lend();
      ring_ = id;
      ring_pages_ = pages;
      return lease;
    };
  });
}

void Session::stage(const Message& request) {
  std::shared_ptr<void> admitted = admit(request);
  const auto asked = std::make_shared<const StageRequest>(StageRequest::parse(request.body));
  std::shared_ptr<const TargetLease> grant = loans_->find(asked->grant);
  if (!grant) throw RevokedError("the grant was revoked during the transfer");
  if (asked->plan.nbytes() == 0) {
    reply(request.id, {});
    return;
  }
  std::shared_ptr<const TargetLease> ring = loans_->find(ring_);
  asked->check(*grant, ring.get());
  DeviceLoop& devices = server_.runtime().devices();
  devices.post([&devices, self = shared_from_this(), id = request.id, admitted, asked, grant, ring,
                pages = ring_pages_.lock()] {
    const bool reads = asked->direction == Direction::kRead;
    // The loans stay out until the device has finished, so a revoke waits for that.
    const Status queued = attempt([&] {
      if (grant->memory.on_device()) pages->pin_for(*grant->memory.devices().front());
      devices.copy(
          asked->plan, (reads ? grant : ring)->memory, (reads ? ring : grant)->memory, {},
          [self, id, admitted, grant, ring](const Status& outcome) { self->reply(id, outcome); });
    });
    if (!queued.ok()) self->reply(id, queued);
  });
}

void Session::audit(const Message& request) {
  answer_later(request, [this, body = request.body]() -> Finish {
    Decoder in(body);
    const std::shared_ptr<const TargetLease> loan = loans_->find(in.get<GrantId>());
    if (!loan) throw RevokedError("the grant was revoked before its checksum was taken");
    check_audit(in, *loan);
    return [] { return std::string(); };
  });
}

void Session::call(Message request) {
  std::shared_ptr<void> admitted = admit(request);
  calls_([self = shared_from_this(), request = std::move(request), admitted] {
    const Status status = attempt([&] {
      Decoder in(request.body);
      const std::string_view name = in.get_string();
      auto found = self->services_.find(name);
      if (found == self->services_.end()) {
        found =
            self->services_.emplace(name, self->server_.make_service(name, self->reader_)).first;
      }
      Service& service = *found->second;
      const std::string_view asked = in.get_string();
      if (const std::optional<Event> ready = service.defer(asked)) {
        self->answer_call_after(*ready, {request.id, &service, std::string(asked), admitted});
      } else {
        self->reply(request.id, {}, service.answer(asked));
      }
    });
    if (!status.ok()) self->reply(request.id, status);
  });
}

void Session::answer_call_after(const Event& ready, DeferredCall call) {
  const auto resume = [weak = weak_from_this(),
                       number = ++last_deferred_call_](const Status& outcome) {
    const auto self = weak.lock();
    if (!self) return;
    self->calls_([self, number, outcome] {
      const auto found = self->deferred_calls_.extract(number);
      if (!found) return;
      const DeferredCall& due = found.mapped();
      std::string answer;
      const Status status =
          outcome.ok() ? attempt([&] { answer = due.service->answer(due.request); }) : outcome;
      self->reply(due.id, status, std::move(answer));
    });
  };
  ready.on_end([weak = server_.weak_runtime(), resume](const Status& outcome) {
    if (const auto runtime = weak.lock()) runtime->control().post([=] { resume(outcome); });
  });
  deferred_calls_.emplace(last_deferred_call_, std::move(call));
}

}  // namespace towline
