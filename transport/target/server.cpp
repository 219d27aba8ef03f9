#include <utility>

#include <towline/common/system.hpp>
#include <towline/transport/event.hpp>
#include <towline/transport/target/server.hpp>
#include <towline/transport/target/session.hpp>

namespace towline {

Server::Server(std::shared_ptr<Runtime> runtime) : runtime_(std::move(runtime)) {
  if (runtime_->options().listen.empty()) return;
  listener_ = std::make_shared<Listener>(runtime_->control(), runtime_->options(),
                                         std::bind_front(&Server::admit, this));
  address_ = listener_->address().str();
  listener_->start();
}

void Server::admit(AuthenticatedSocket incoming, bool joins) {
  const SessionId id = incoming.session;
  const Status status = attempt([&] {
    if (!joins) {
      start_session(std::move(incoming));
    } else if (const auto session = find_session(id);
               session && session->is_reader() == incoming.reader) {
      session->adopt(std::move(incoming.socket));
    }
  });
  // The initiator believes that the socket is in use, and must hear why it is not.
  if (const auto session = status.ok() ? nullptr : find_session(id))
    session->close(status.message());
}

std::shared_ptr<Session> Server::find_session(SessionId id) const {
  const auto found = sessions_.find(id);
  return found == sessions_.end() ? nullptr : found->second;
}

void Server::start_session(AuthenticatedSocket incoming) {
  // A new descriptor gets the lowest free number, so this socket's number says how many are in use.
  constexpr uint64_t kHeadroom = 24;
  const bool lacks_descriptors = incoming.socket.get() + kHeadroom > descriptor_limit();
  const auto session = std::make_shared<Session>(*this, std::move(incoming));
  sessions_.emplace(session->id(), session);
  ++runtime_->counters().peers_accepted;
  session->start();
  if (const int most = runtime_->options().max_peers; std::ssize(sessions_) > most) {
    session->close(text("it has ", most, " peers already (raise its max_peers)"));
  } else if (lacks_descriptors) {
    session->close("it has too many open files for another peer (raise its `ulimit -n`)");
  } else if (session->is_reader() && !serves_readers()) {
    session->close("it is not a pool's node, and does not take the readers' token");
  }
}

void Server::forget(SessionId session) {
  sessions_.erase(session);
  ++runtime_->counters().peers_gone;
}

std::shared_ptr<ExposedGrant> Server::expose(std::string name, TensorSet tensors, bool writable) {
  runtime_->check_process();
  if (address_.empty()) {
    throw InvalidArgumentError("cannot expose ", quote(name), ": the agent does not listen");
  }
  std::optional<Event> ready = gate_for(tensors.memory());
  const std::scoped_lock lock(mutex_);
  if (closed_) throw CancelledError("the agent is closed");
  if (grants_.contains(name)) {
    throw InvalidArgumentError(quote(name), " is already exposed (revoke it first)");
  }
  auto exposed = std::make_shared<ExposedGrant>(GrantId{++last_grant_}, name, std::move(tensors),
                                                writable, std::move(ready));
  grants_.emplace(std::move(name), exposed);
  return exposed;
}

std::shared_ptr<ExposedGrant> Server::expose_unnamed(const Memory& memory) {
  TensorSet whole = TensorSet::of_bytes(memory);
  const std::scoped_lock lock(mutex_);
  return std::make_shared<ExposedGrant>(GrantId{++last_grant_}, "", std::move(whole), true);
}

std::shared_ptr<ExposedGrant> Server::find_grant(std::string_view name) {
  const std::scoped_lock lock(mutex_);
  const auto found = grants_.find(name);
  if (found == grants_.end()) throw NotFoundError("it exposes nothing named ", quote(name));
  return found->second;
}

template <class Action>
void Server::for_each_holder(const std::shared_ptr<ExposedGrant>& exposed, Action action) {
  runtime_->control().post([this, exposed, action = std::move(action)] {
    for (auto holder = exposed->holder_after(SessionId::kNone); holder;
         holder = exposed->holder_after(*holder)) {
      if (const auto session = find_session(*holder)) action(*session);
    }
  });
}

void Server::revoke(const std::shared_ptr<ExposedGrant>& exposed) {
  if (runtime_->control().inherited()) return;
  {
    const std::scoped_lock lock(mutex_);
    const auto found = grants_.find(exposed->name());
    if (found != grants_.end() && found->second == exposed) grants_.erase(found);
  }
  // The contents are held to the end, so that they are freed and deregistered here and not on the
  // control thread.
  const std::optional<ExposedGrant::Contents> contents = exposed->withdraw();
  if (!exposed->holder_after(SessionId::kNone)) return;

  for_each_holder(exposed, [id = exposed->id()](Session& session) { session.recall(id); });
  const Duration timeout = runtime_->options().revoke_timeout;
  if (exposed->await_release(timeout)) return;

  // Quoting the name allocates, and a failure to do so must not keep the peers from being fenced.
  const Status reason = attempt([&] {
    throw RevokedError("the grant ", quote(exposed->name()),
                       " was revoked, and this side did not let go within ",
                       format_duration(timeout));
  });
  for_each_holder(exposed, [reason](Session& session) { session.close(reason.message()); });
  exposed->await_release(kLongestWait);
}

void Server::add_service(std::string name, ServiceFactory factory, bool for_readers) {
  const std::scoped_lock lock(mutex_);
  auto& services = for_readers ? reader_services_ : services_;
  if (services.contains(name)) {
    throw InvalidArgumentError("the service ", quote(name), " is already being served");
  }
  services.emplace(std::move(name), std::move(factory));
}

bool Server::serves_readers() {
  const std::scoped_lock lock(mutex_);
  return !reader_services_.empty();
}

std::unique_ptr<Service> Server::make_service(std::string_view name, bool for_reader) {
  std::unique_lock lock(mutex_);
  const auto& services = for_reader ? reader_services_ : services_;
  const auto found = services.find(name);
  if (found == services.end()) {
    if (services_.contains(name)) throw AccessError("the readers' token cannot use ", quote(name));
    throw NotFoundError("it is an agent, but serves no ", quote(name));
  }
  const ServiceFactory factory = found->second;
  lock.unlock();
  return factory();
}

void Server::check_open() {
  const std::scoped_lock lock(mutex_);
  if (closed_) throw CancelledError("the agent is closed");
}

void Server::close() {
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
  }
  const Event closed;
  runtime_->control().post([this, closed] {
    if (listener_) listener_->close();
    for (const auto& [id, session] : std::exchange(sessions_, {})) session->close("it is closing");
    closed.set();
  });
  static_cast<void>(closed.outcome());
  notices_.close();
}

void Server::revoke_all() {
  std::unique_lock lock(mutex_);
  const auto grants = std::exchange(grants_, {});
  const auto services = std::exchange(services_, {});
  const auto reader_services = std::exchange(reader_services_, {});
  lock.unlock();
  for (const auto& [name, exposed] : grants) exposed->withdraw();
}

}  // namespace towline
