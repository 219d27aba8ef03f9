#include <utility>

#include <towline/common/system.hpp>
#include <towline/transport/event.hpp>
#include <towline/transport/target/server.hpp>
#include <towline/transport/target/session.hpp>

namespace towline {

Server::Server(std::shared_ptr<Runtime> runtime) : runtime_(std::move(runtime)) {
  if (runtime_->options().listen.empty()) return;
  listener_.emplace(runtime_->control(), runtime_->options(),
                    [this](Authenticated caller, bool joins) { admit(std::move(caller), joins); });
  address_ = listener_->address().str();
}

void Server::admit(Authenticated caller, bool joins) {
  const SessionId id = caller.session;
  const Status status = attempt([&] {
    if (!joins) {
      start_session(std::move(caller));
    } else if (const auto found = sessions_.find(id); found != sessions_.end()) {
      if (found->second->is_reader() == caller.reader)
        found->second->adopt(std::move(caller.socket));
    }
  });
  if (status.ok()) return;
  // The peer takes the socket to be in use, and must hear why it is not.
  if (const auto found = sessions_.find(id); found != sessions_.end()) {
    std::shared_ptr(found->second)->close(status.message());
  }
}

void Server::start_session(Authenticated caller) {
  // A new descriptor gets the lowest free number, so this one's says how many are in use.
  constexpr uint64_t kHeadroom = 24;
  const bool cramped = caller.socket.get() + kHeadroom > descriptor_limit();
  const auto session =
      std::make_shared<Session>(*this, caller.session, std::move(caller.socket), caller.reader);
  sessions_.emplace(caller.session, session);
  ++runtime_->counters().peers_accepted;
  session->start();
  if (const int most = runtime_->options().max_peers; std::ssize(sessions_) > most) {
    session->close(text("it has ", most, " peers already (raise its max_peers)"));
  } else if (cramped) {
    session->close("it has too many open files for another peer (raise its `ulimit -n`)");
  } else if (caller.reader && !serves_readers()) {
    session->close("it is not a pool's node, and does not take the readers' token");
  }
}

void Server::forget(SessionId session) {
  sessions_.erase(session);
  ++runtime_->counters().peers_gone;
}

std::shared_ptr<Exposure> Server::expose(std::string name, TensorSet tensors, bool writable) {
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
  auto exposure = std::make_shared<Exposure>(GrantId{++last_grant_}, name, std::move(tensors),
                                             writable, std::move(ready));
  grants_.emplace(std::move(name), exposure);
  return exposure;
}

std::shared_ptr<Exposure> Server::expose_unnamed(const Memory& memory) {
  TensorSet whole = TensorSet::of_bytes(memory);
  const std::scoped_lock lock(mutex_);
  return std::make_shared<Exposure>(GrantId{++last_grant_}, "", std::move(whole), true);
}

std::shared_ptr<Exposure> Server::find_grant(std::string_view name) {
  const std::scoped_lock lock(mutex_);
  const auto found = grants_.find(name);
  if (found == grants_.end()) throw NotFoundError("it exposes nothing named ", quote(name));
  return found->second;
}

template <class Action>
void Server::with_borrowers(const std::shared_ptr<Exposure>& exposure, Action action) {
  runtime_->control().post([this, exposure, action = std::move(action)] {
    for (auto borrower = exposure->borrower_after(SessionId::kNone); borrower;
         borrower = exposure->borrower_after(*borrower)) {
      if (const auto found = sessions_.find(*borrower); found != sessions_.end()) {
        action(*std::shared_ptr(found->second));
      }
    }
  });
}

void Server::revoke(const std::shared_ptr<Exposure>& exposure) {
  if (runtime_->control().inherited()) return;
  {
    const std::scoped_lock lock(mutex_);
    const auto found = grants_.find(exposure->name());
    if (found != grants_.end() && found->second == exposure) grants_.erase(found);
  }
  // Held to the end, so that freeing and deregistering happen here and not on the control thread.
  const std::optional<Exposure::Contents> contents = exposure->withdraw();
  if (!exposure->borrower_after(SessionId::kNone)) return;

  with_borrowers(exposure, [id = exposure->id()](Session& session) { session.recall(id); });
  const Duration patience = runtime_->options().revoke_timeout;
  if (exposure->await_return(patience)) return;

  const Status reason = attempt([&] {
    throw RevokedError("the grant ", quote(exposure->name()), " was revoked, and this side did ",
                       "not let go within ", format_duration(patience));
  });
  with_borrowers(exposure, [reason](Session& session) { session.close(reason.message()); });
  exposure->await_return(std::nullopt);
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
  mailbox_.close();
}

void Server::revoke_all() {
  std::unique_lock lock(mutex_);
  const auto grants = std::exchange(grants_, {});
  const auto services = std::exchange(services_, {});
  const auto reader_services = std::exchange(reader_services_, {});
  lock.unlock();
  for (const auto& [name, exposure] : grants) exposure->withdraw();
}

}  // namespace towline
