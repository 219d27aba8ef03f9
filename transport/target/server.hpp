#pragma once

#include <map>

#include <towline/transport/runtime/runtime.hpp>
#include <towline/transport/service.hpp>
#include <towline/transport/target/exposed_grant.hpp>
#include <towline/transport/target/listener.hpp>
#include <towline/transport/target/notice_queue.hpp>

namespace towline {

class Session;

/// The server is the target side of an agent: its grants, notices, services and sessions. Agent and
/// Grant call it on the user's thread, and Session calls it on the control thread and on workers.
/// The listener and the sessions belong to the control thread. The server outlives the runtime's
/// threads.
class Server {
 public:
  explicit Server(std::shared_ptr<Runtime> runtime);

  const std::string& address() const { return address_; }
  Runtime& runtime() { return *runtime_; }
  std::weak_ptr<Runtime> weak_runtime() const { return runtime_; }
  NoticeQueue& notices() { return notices_; }

  std::shared_ptr<ExposedGrant> expose(std::string name, TensorSet tensors, bool writable);
  /// Returns a writable grant that no name leads to. A session uses one for its ring.
  std::shared_ptr<ExposedGrant> expose_unnamed(const Memory& memory);
  /// Returns the grant with this name, or throws NotFoundError.
  std::shared_ptr<ExposedGrant> find_grant(std::string_view name);
  /// Recalls every lease, and fences the peers that do not answer in time. It works even when the
  /// heap has run out.
  void revoke(const std::shared_ptr<ExposedGrant>& exposed);

  /// Registers a service. Peers that have only the readers' token have a separate set of services.
  void add_service(std::string name, ServiceFactory factory, bool for_readers = false);
  /// Creates one peer's instance of a service. Throws NotFoundError, or AccessError if a reader
  /// asks for a service that is not for readers.
  std::unique_ptr<Service> make_service(std::string_view name, bool for_reader);

  /// Starts a session on the socket, or hands the socket to the session that it `joins`. It runs on
  /// the control thread.
  void admit(AuthenticatedSocket incoming, bool joins);
  /// Removes a session that has closed. It runs on the control thread.
  void forget(SessionId session);

  /// Throws CancelledError once the server has closed.
  void check_open();
  /// Stops listening and ends every session.
  void close();
  /// Drops every grant and service. Call it after the runtime has stopped.
  void revoke_all();

 private:
  bool serves_readers();
  /// Returns null if there is no such session. It runs on the control thread.
  std::shared_ptr<Session> find_session(SessionId id) const;
  void start_session(AuthenticatedSocket incoming);
  /// Has the control thread call `action` on each session that holds a lease on the grant.
  template <class Action>
  void for_each_holder(const std::shared_ptr<ExposedGrant>& exposed, Action action);

  std::shared_ptr<Runtime> runtime_;
  NoticeQueue notices_;
  std::map<SessionId, std::shared_ptr<Session>> sessions_;

  std::mutex mutex_;
  bool closed_ = false;
  uint64_t last_grant_ = 0;
  std::map<std::string, std::shared_ptr<ExposedGrant>, std::less<>> grants_;
  std::map<std::string, ServiceFactory, std::less<>> services_;
  std::map<std::string, ServiceFactory, std::less<>> reader_services_;

  std::string address_;
  std::shared_ptr<Listener> listener_;
};

}  // namespace towline
