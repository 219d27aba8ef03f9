#pragma once

#include <map>

#include <towline/transport/runtime/runtime.hpp>
#include <towline/transport/service.hpp>
#include <towline/transport/target/exposed_grant.hpp>
#include <towline/transport/target/listener.hpp>
#include <towline/transport/target/notice_queue.hpp>

namespace towline {

class Session;

/// The side of an agent that peers reach: its grants, notices and services. Any thread may call it;
/// the listener and the sessions belong to the control thread. It outlives the runtime's threads.
class Server {
 public:
  explicit Server(std::shared_ptr<Runtime> runtime);

  const std::string& address() const { return address_; }
  Runtime& runtime() { return *runtime_; }
  std::weak_ptr<Runtime> weak_runtime() const { return runtime_; }
  NoticeQueue& notices() { return notices_; }

  std::shared_ptr<ExposedGrant> expose(std::string name, TensorSet tensors, bool writable);
  /// A writable grant that no name leads to, for one session to lend.
  std::shared_ptr<ExposedGrant> expose_unnamed(const Memory& memory);
  /// Throws NotFoundError.
  std::shared_ptr<ExposedGrant> find_grant(std::string_view name);
  /// Recalls every lease, and fences the peers that do not answer in time. It works even when the
  /// heap has run out.
  void revoke(const std::shared_ptr<ExposedGrant>& exposed);

  /// Peers that have only the readers' token have services of their own.
  void add_service(std::string name, ServiceFactory factory, bool for_readers = false);
  /// Throws NotFoundError, or AccessError for a service that is not for readers.
  std::unique_ptr<Service> make_service(std::string_view name, bool for_reader);

  /// On the control thread: starts a session on the socket, or hands it to the one that it `joins`.
  void admit(AuthenticatedSocket incoming, bool joins);
  /// On the control thread, when a session has closed.
  void forget(SessionId session);

  /// Throws once closed.
  void check_open();
  /// Stops listening and ends every session.
  void close();
  /// After the runtime has stopped.
  void revoke_all();

 private:
  bool serves_readers();
  /// Returns null if there is no such session. It runs on the control thread.
  std::shared_ptr<Session> find_session(SessionId id) const;
  void start_session(AuthenticatedSocket incoming);
  /// Has the control thread call `action` on each session that has the grant on lease.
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
