#include <utility>

#include <towline/common/background.hpp>
#include <towline/common/debug.hpp>
#include <towline/transport/control/requests.hpp>
#include <towline/transport/target/fetched_writes.hpp>
#include <towline/transport/target/lease_offer.hpp>
#include <towline/transport/target/session.hpp>
#include <towline/transport/target/session_ring.hpp>

/// Writes a debug line about this session.
#define TOWLINE_TRACE_SESSION(...) TOWLINE_DEBUG("peer ", peer_, ": ", __VA_ARGS__)

namespace towline {

/// The leases that one initiator holds. It has a lock because backends' threads look leases up.
class Session::LeaseTable final : public TargetLeases {
  struct CountedLease {
    std::shared_ptr<const TargetLease> lease;
    /// Leases are counted, because the release of one can arrive after the next has been given.
    uint64_t count = 0;
  };

 public:
  std::shared_ptr<const TargetLease> find(GrantId grant) override {
    const std::scoped_lock lock(mutex_);
    const auto found = leases_.find(grant);
    return found == leases_.end() ? nullptr : found->second.lease;
  }

  std::pmr::vector<std::shared_ptr<const TargetLease>> all() override {
    std::pmr::vector<std::shared_ptr<const TargetLease>> listed(reserve());
    const std::scoped_lock lock(mutex_);
    listed.reserve(leases_.size());
    for (const auto& [grant, counted] : leases_) listed.push_back(counted.lease);
    return listed;
  }

  void add(GrantId grant, std::shared_ptr<const TargetLease> lease) {
    const std::scoped_lock lock(mutex_);
    CountedLease& counted = leases_[grant];
    counted.lease.swap(lease);
    ++counted.count;
  }

  void release(GrantId grant) {
    std::shared_ptr<const TargetLease> ended;
    const std::scoped_lock lock(mutex_);
    const auto found = leases_.find(grant);
    if (found == leases_.end() || --found->second.count > 0) return;
    ended = std::move(found->second.lease);
    leases_.erase(found);
  }

  void clear() {
    std::map<GrantId, CountedLease> leases;
    const std::scoped_lock lock(mutex_);
    leases.swap(leases_);
  }

 private:
  std::mutex mutex_;
  std::map<GrantId, CountedLease> leases_;
};

Session::Session(Server& server, AuthenticatedSocket incoming)
    : server_(server),
      id_(incoming.session),
      reader_(incoming.reader),
      peer_(incoming.remote.str()),
      channel_(server.runtime().control(), std::move(incoming.socket),
               server.runtime().options().peer_timeout),
      leases_(std::make_shared<LeaseTable>()),
      requests_(server.runtime().workers().make_strand()),
      calls_(server.runtime().workers().make_strand()) {}

void Session::start() {
  TOWLINE_TRACE_SESSION("session opened", reader_ ? " for a reader" : "");
  const auto self = shared_from_this();
  channel_.start({[self](Message message) { self->handle(std::move(message)); },
                  [self](const Status& why) { self->close(why.message()); }});
}

void Session::adopt(Descriptor stream) {
  for (const auto& [slot, endpoint] : endpoints_) {
    if (stream) endpoint->adopt(stream);
  }
}

void Session::recall(GrantId grant) {
  if (!leases_->find(grant)) return;
  TOWLINE_TRACE_SESSION("recalling grant ", number_of(grant));
  channel_.send({MessageKind::kRecall, number_of(grant)});
}

void Session::close(const std::string& reason) {
  if (closed_.exchange(true)) return;
  TOWLINE_TRACE_SESSION("session closed: ", reason);
  channel_.close(reason);
  endpoints_.clear();  // The initiator is fenced before its leases are dropped.
  leases_->clear();
  deferred_.clear();
  if (const auto sources = std::exchange(fetched_writes_, nullptr)) sources->close();
  while (!mappable_.empty()) release_mapped_buffers(mappable_.begin()->first);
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
    if (message.truncated) throw std::bad_alloc();
    switch (message.kind) {
      case LinkRequest::kKind:
        return link(message);
      case FenceRequest::kKind:
        return fence(message);
      case ChecksumRequest::kKind:
        return verify_checksum(message);
      case OpenGrantRequest::kKind:
        return open(message);
      case RingRequest::kKind:
        return open_ring(message);
      case StageRequest::kKind:
        return stage(message);
      case FetchWriteRequest::kKind:
        return fetch_write(std::move(message));
      case UnmapSourceRequest::kKind:
        return unmap_source(message);
      case NoticeRequest::kKind:
        return take_notice(std::move(message));
      case CallRequest::kKind:
        return call(std::move(message));
      case MessageKind::kRelease:
        TOWLINE_TRACE_SESSION("released grant ", message.id);
        return leases_->release(GrantId{message.id});
      case MessageKind::kUnmapped:
        return release_mapped_buffers(GrantId{message.id});
      default:
        throw FormatError("message kind ", static_cast<uint32_t>(message.kind), " is unknown");
    }
  });
  if (!status.ok()) reply(id, status);
}

void Session::take_notice(Message request) {
  if (reader_) throw AccessError("the readers' token cannot leave a notice");
  TOWLINE_TRACE_SESSION("notice of ", format_bytes(request.body.size()));
  for (Device* device : written_by_nic_) device->flush_nic_writes();
  server_.notices().put(std::move(request.body));
  reply(request.id, {});
}

void Session::reply(uint64_t id, const Status& status, std::string body) {
  if (!status.ok()) TOWLINE_TRACE_SESSION("refused a request: ", status.message());
  const Status sent = attempt([&] {
    const Status outcome = status.ok() ? Message::check_size(body.size()) : status;
    channel_.send(outcome.ok() ? Message{MessageKind::kReply, id, std::move(body)}
                               : Message{MessageKind::kRefusal, id, outcome.serialize()});
  });
  if (sent.ok()) return;
  // Without an answer, the initiator would wait for as long as the heartbeats go on. This refusal
  // is short enough to need no allocation.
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

template <class Action>
auto Session::on_control_thread(Action action) {
  return [runtime = server_.weak_runtime(), weak = weak_from_this(), action](const Status& status) {
    if (const auto live = runtime.lock()) {
      live->control().post([weak, action, status] {
        if (const auto self = weak.lock()) action(self, status);
      });
    }
  };
}

Task Session::make_answer(const Message& request, std::function<Finish()> work) {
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

void Session::answer_later(const Message& request, std::function<Finish()> work,
                           const std::optional<Event>& ready) {
  Task task = make_answer(request, std::move(work));
  if (!ready || ready->done()) {
    requests_(std::move(task));
    return;
  }
  ready->on_end(on_control_thread([number = ++last_deferred_](const auto& self, const Status&) {
    if (const auto found = self->deferred_.extract(number)) self->requests_(found.mapped());
  }));
  deferred_.emplace(last_deferred_, std::move(task));
}

void Session::link(const Message& request) {
  const auto asked = decode<LinkRequest>(request.body);
  if (asked.slot >= LinkSetup::kSlots)
    throw FormatError("a link has ", LinkSetup::kSlots, " slots");
  const auto on_failure =
      on_control_thread([](const auto& self, const Status& why) { self->close(why.message()); });
  const TargetEndpointSetup setup{asked.slot, asked.offer, leases_, on_failure, peer_};
  Task task = make_answer(request, [this, name = asked.backend, setup]() -> Finish {
    const auto made = std::make_shared<std::unique_ptr<TargetEndpoint>>(
        server_.runtime().backend(name).accept(setup));
    return [this, key = std::pair(name, setup.slot), made] {
      TOWLINE_TRACE_SESSION("link set up on ", key.first, ", slot ", key.second);
      return (endpoints_[key] = std::move(*made))->answer();
    };
  });
  if (Runtime::accept_blocks(asked.backend)) {
    server_.runtime().accept_in_background(std::move(task));
  } else {
    requests_(std::move(task));
  }
}

void Session::fence(const Message& request) {
  const auto asked = decode<FenceRequest>(request.body);
  endpoints_.erase({asked.backend, asked.slot});
  TOWLINE_TRACE_SESSION("fenced ", asked.backend, ", slot ", asked.slot);
  reply(request.id, {});
}

void Session::open(const Message& request) {
  const auto asked = decode<OpenGrantRequest>(request.body);
  const std::shared_ptr<ExposedGrant> exposed = server_.find_grant(asked.grant);
  if (reader_ && exposed->writable()) {
    throw AccessError("the readers' token cannot open the writable grant ", quote(exposed->name()));
  }
  answer_later(
      request, [this, exposed, backend = asked.backend] { return offer(exposed, backend); },
      exposed->ready());
}

Session::Finish Session::offer(const std::shared_ptr<ExposedGrant>& exposed,
                               const std::string& backend) {
  const auto revoked = [exposed] {
    return NotFoundError("it has just revoked ", quote(exposed->name()));
  };
  if (const std::optional<Event>& ready = exposed->ready()) ready->outcome().check();
  const std::optional<ExposedGrant::Contents> contents = exposed->contents();
  if (!contents) throw revoked();
  const Layout& layout = contents->tensors.layout();
  const Memory& memory = contents->tensors.memory();
  const GrantedMemory granted{
      memory, exposed->writable(), Footprint::of(layout, memory.size()),
      server_.runtime().keys_outlive_grants() ? nullptr : contents->lifetime};
  LeaseOffer made(server_.runtime(), backend, layout, granted);
  // The lease is created only in this last step, so that it is either refused here or recalled
  // after this reply.
  return [this, exposed, revoked, backend, footprint = granted.footprint,
          made = std::move(made)]() mutable {
    Message::check_size(made.size()).check();
    auto lease =
        exposed->add_lease(id_, footprint, made.exported ? made.exported->hold : std::any());
    if (!lease) throw revoked();
    if (made.exported && lease->writable) {
      written_by_nic_.insert(lease->memory.devices().begin(), lease->memory.devices().end());
    }
    const auto first = endpoints_.find({backend, 0});
    if (made.exported && first != endpoints_.end()) first->second->announce(*made.exported);
    std::string body = encode(made.reply(*exposed));
    decltype(mappable_) mappable;
    if (!made.mappable.empty()) mappable.emplace(exposed->id(), std::move(made.mappable));
    // Nothing may fail after this, since an initiator that is refused never releases the lease.
    leases_->add(exposed->id(), std::move(lease));
    mappable_.merge(mappable);
    TOWLINE_TRACE_SESSION("opened grant ", number_of(exposed->id()), ", ",
                          exposed->name().empty() ? "the ring" : quote(exposed->name()));
    return body;
  };
}

void Session::release_mapped_buffers(GrantId unmapped) {
  auto found = mappable_.extract(unmapped);
  if (!found) return;
  server_.runtime().workers().post(
      [buffers = std::move(found.mapped())]() mutable { buffers.clear(); });
}

void Session::open_ring(const Message& request) {
  const auto asked = decode<RingRequest>(request.body);
  const std::shared_ptr<const TargetLease> lease = leases_->find(asked.grant);
  if (!lease || !lease->may_be_staged()) throw NotFoundError("no such grant needs a ring");
  if (asked.size < kRingBytes || asked.size > kLargestRingBytes || asked.size % kChunkBytes != 0) {
    throw FormatError("a ring cannot have ", asked.size, " bytes");
  }
  const auto check_ringless = [this] {
    if (leases_->find(ring_)) throw AccessError("this side has a ring already");
  };
  check_ringless();
  Device* device = lease->memory.on_device() ? lease->memory.devices().front() : nullptr;
  answer_later(request, [this, asked, device, check_ringless]() -> Finish {
    const auto pages = std::make_shared<SessionRing>(device, asked.size);
    const std::shared_ptr<ExposedGrant> ring = server_.expose_unnamed(pages->memory());
    return
        [this, check_ringless, pages, id = ring->id(), finish_offer = offer(ring, asked.backend)] {
          check_ringless();
          std::string body = finish_offer();
          ring_ = id;
          ring_pages_ = pages;
          return body;
        };
  });
}

void Session::stage(const Message& request) {
  std::shared_ptr<void> admitted = admit(request);
  const auto asked = StageRequest::decode_bounded(request.body);
  const bool reads = asked.direction == Direction::kRead;
  Plan plan = asked.to_plan();
  TOWLINE_TRACE_SESSION("staging ", format_bytes(plan.nbytes()), reads ? " from" : " to", " grant ",
                        number_of(asked.grant));
  std::shared_ptr<const TargetLease> grant = leases_->find(asked.grant);
  if (!grant) throw RevokedError("the grant was revoked during the transfer");
  if (plan.nbytes() == 0) {
    reply(request.id, {});
    return;
  }
  std::shared_ptr<const TargetLease> ring = leases_->find(ring_);
  asked.check(plan, *grant, ring.get());
  DeviceLoop& devices = server_.runtime().devices();
  devices.post([&devices, self = shared_from_this(), id = request.id, admitted, reads,
                plan = std::move(plan), grant, ring, pages = ring_pages_.lock()] {
    // The leases are held until the device has finished, so a revoke waits for the copy.
    const Status queued = attempt([&] {
      if (grant->memory.on_device()) pages->pin_for(*grant->memory.devices().front());
      devices.copy(
          plan, (reads ? grant : ring)->memory, (reads ? ring : grant)->memory, {},
          [self, id, admitted, grant, ring](const Status& outcome) { self->reply(id, outcome); });
    });
    if (!queued.ok()) self->reply(id, queued);
  });
}

void Session::fetch_write(Message request) {
  std::function<bool()> is_fenced;
  for (const auto& [slot, endpoint] : endpoints_) {
    if (!is_fenced) is_fenced = endpoint->initiator_fence();
  }
  if (!is_fenced || !server_.runtime().options().allows_ipc()) {
    throw AccessError("this side maps no peer's GPU memory");
  }
  if (!fetched_writes_)
    fetched_writes_ = std::make_shared<FetchedWrites>(server_.runtime().control());
  std::shared_ptr<void> admitted = admit(request);
  requests_([self = shared_from_this(), request = std::move(request), sources = fetched_writes_,
             is_fenced, admitted] {
    const Status status =
        attempt([&] { self->start_fetch(request, *sources, is_fenced, admitted); });
    if (!status.ok()) self->reply(request.id, status);
  });
}

void Session::start_fetch(const Message& request, FetchedWrites& sources,
                          const std::function<bool()>& is_fenced,
                          const std::shared_ptr<void>& admitted) {
  const auto asked = decode<FetchWriteRequest>(request.body);
  const std::shared_ptr<const TargetLease> grant = leases_->find(asked.grant);
  if (!grant) throw RevokedError("the grant was revoked during the transfer");
  Plan plan = asked.to_plan(*grant);
  Device* device = grant->memory.sole_device();
  if (device == nullptr) throw AccessError("only a grant on one GPU can fetch a write");
  TOWLINE_TRACE_SESSION("fetching ", format_bytes(plan.nbytes()), " into grant ",
                        number_of(asked.grant));
  Memory source;
  const Status mapped = attempt([&] { source = sources.map(asked.buffers, *device); });
  if (!mapped.ok()) return reply(request.id, {}, mapped.message());
  if (!plan.fits(source.size(), UINT64_MAX)) throw AccessError("a chunk lies outside its buffers");
  DeviceLoop& devices = server_.runtime().devices();
  devices.post([&devices, self = shared_from_this(), id = request.id, admitted, is_fenced,
                plan = std::move(plan), source, grant] {
    const Status queued = attempt([&] {
      // A request that was given up long ago must not bring in what its buffer holds by now.
      if (is_fenced()) throw ConnectionError("this side hung up");
      // The lease is held until the device has finished, so a revoke waits for the copy.
      devices.copy(
          plan, source, grant->memory, {},
          [self, id, admitted, grant](const Status& outcome) { self->reply(id, outcome); });
    });
    if (!queued.ok()) self->reply(id, queued);
  });
}

void Session::unmap_source(const Message& request) {
  const std::string handle(decode<UnmapSourceRequest>(request.body).handle);
  const auto answer = on_control_thread(
      [id = request.id](const auto& self, const Status& status) { self->reply(id, status); });
  requests_([sources = fetched_writes_, handle, answer, admitted = admit(request)] {
    if (sources) sources->unmap(handle);
    // The background's tasks run in order, so this one follows the unmapping.
    const Status queued = attempt([&] { run_in_background([answer] { answer({}); }); });
    if (!queued.ok()) answer(queued);
  });
}

void Session::verify_checksum(const Message& request) {
  answer_later(request, [this, body = request.body]() -> Finish {
    const auto asked = decode<ChecksumRequest>(body);
    TOWLINE_TRACE_SESSION("verifying a checksum of grant ", number_of(asked.grant));
    const std::shared_ptr<const TargetLease> lease = leases_->find(asked.grant);
    if (!lease) throw RevokedError("the grant was revoked before its checksum was taken");
    asked.verify(*lease);
    return [] { return std::string(); };
  });
}

void Session::call(Message request) {
  std::shared_ptr<void> admitted = admit(request);
  calls_([self = shared_from_this(), request = std::move(request), admitted] {
    const Status status = attempt([&] { self->serve_call(request, admitted); });
    if (!status.ok()) self->reply(request.id, status);
  });
}

void Session::serve_call(const Message& request, const std::shared_ptr<void>& admitted) {
  const auto asked = decode<CallRequest>(request.body);
  TOWLINE_TRACE_SESSION("call to ", quote(asked.service));
  auto found = services_.find(asked.service);
  if (found == services_.end()) {
    found = services_.emplace(asked.service, server_.make_service(asked.service, reader_)).first;
  }
  Service& service = *found->second;
  const std::optional<Event> ready = service.defer(asked.request);
  if (!ready) return reply(request.id, {}, service.answer(asked.request));

  const auto resume = [number = ++last_deferred_call_](const auto& self, const Status& outcome) {
    self->calls_([self, number, outcome] {
      if (const auto due = self->deferred_calls_.extract(number)) due.mapped()(outcome);
    });
  };
  ready->on_end(on_control_thread(resume));
  auto finish = [this, id = request.id, &service, kept = std::string(asked.request),
                 admitted](const Status& outcome) {
    std::string answer;
    const Status status = outcome.ok() ? attempt([&] { answer = service.answer(kept); }) : outcome;
    reply(id, status, std::move(answer));
  };
  deferred_calls_.emplace(last_deferred_call_, std::move(finish));
}

}  // namespace towline
