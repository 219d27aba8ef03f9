#pragma once

#include <boost/intrusive/list.hpp>

#include <list>
#include <map>
#include <unordered_map>

#include <towline/transport/control/channel.hpp>
#include <towline/transport/control/dialer.hpp>
#include <towline/transport/control/requests.hpp>
#include <towline/transport/initiator/device_path_selector.hpp>
#include <towline/transport/initiator/operation.hpp>
#include <towline/transport/initiator/reorder_buffer.hpp>
#include <towline/transport/initiator/route.hpp>
#include <towline/transport/initiator/staging.hpp>

namespace towline {

/// The state behind a Peer: a control channel, a route, and the leases on the peer's grants.
/// Callers submit on their own threads, to spare small transfers a hop, so it has a lock; nothing
/// is called with that lock held.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  using OnReply = std::function<void(Status, std::string body)>;
  using OperationPtr = std::shared_ptr<Operation>;

  /// Transfers that have been started and have not ended.
  static constexpr size_t kMaxOperations = size_t{1} << 20U;

  /// Blocks until the channel is up. It then lives until it is closed.
  static std::shared_ptr<Connection> dial(const std::shared_ptr<Runtime>& runtime,
                                          const Address& address);
  Connection(std::shared_ptr<Runtime> runtime, std::string address, AuthenticatedSocket dialed);

  const std::string& address() const { return address_; }
  Runtime& runtime() const { return *runtime_; }
  /// Establish it before any `start`.
  Route& route() { return route_; }
  DevicePathSelector& device_paths() { return device_paths_; }
  Staging& staging() { return staging_; }
  /// Urgent transfers have a buffer of their own, so that they never wait for a bulk one's slot.
  ReorderBuffer& reorder_buffer(bool urgent) { return reorder_buffers_.at(urgent ? 1 : 0); }
  bool is_open() const { return !runtime_->control().inherited() && closure().ok(); }
  /// Why it has closed, if it has.
  Status closure() const;

  /// The transfer's handle holds `keeper`.
  Transfer start(std::shared_ptr<TransferSpec>&& spec, RunOptions options,
                 std::shared_ptr<const void> keeper, Operation::Goal goal = Operation::Goal::kMove);
  /// For an operation that has ended.
  void retire(const OperationPtr& operation);

  /// `on_reply` runs once: on the control thread if the peer answers. If this throws, it never
  /// runs.
  template <class Request>
  void request(const Request& body, OnReply on_reply) {
    send_request(Request::kKind, encode(body), std::move(on_reply));
  }
  /// Calls a service of the target. Unless `answer` is null, it is filled before the event ends.
  Event call(const CallRequest& body, std::shared_ptr<std::string> answer);
  /// Tells the owner that it has let go of a grant, unless the connection has failed.
  void send_lease_message(MessageKind kind, GrantId grant);
  /// Blocks, to dial a socket that joins this session.
  Descriptor open_stream() const;

  void close(const Status& why);
  void close_when_idle();

 private:
  /// A live operation's place among the users of a lease. Destroying it takes it off their list.
  struct LeaseUser : boost::intrusive::list_base_hook<
                         boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
    Operation* operation = nullptr;
  };

  using LeaseUsers = boost::intrusive::list<LeaseUser, boost::intrusive::constant_time_size<false>>;

  struct HeldLease {
    std::shared_ptr<const Lease> lease;
    LeaseUsers users;
  };
  using Leases = std::map<std::string, HeldLease, std::less<>>;

  struct PendingRequest {
    MessageKind kind;
    OnReply on_reply;
  };

  void send_request(MessageKind kind, std::string body, OnReply on_reply);
  void handle(Message message);
  void resolve_after(const Event& gate, const OperationPtr& operation);
  /// Launches the operation, now or once its lease has come, or else ends it.
  void resolve(const OperationPtr& operation);
  void find_lease(const OperationPtr& operation);
  /// Asks on behalf of the first `waiters` that wait.
  void open(const std::string& name, size_t waiters);
  void opened(const std::string& name, size_t waiters, Status status, std::string_view body);
  /// If it throws, nothing has changed.
  void list_lease(const std::string& name, const std::shared_ptr<const Lease>& lease);
  void recall(GrantId grant);

  const std::shared_ptr<Runtime> runtime_;
  const std::string address_;
  const Address remote_;
  const SessionId session_;
  Channel channel_;
  Route route_;
  DevicePathSelector device_paths_;
  Staging staging_;
  std::array<ReorderBuffer, 2> reorder_buffers_;
  const std::function<bool(Task)> strand_;

  mutable std::mutex mutex_;
  Status closed_;
  bool close_when_idle_ = false;
  uint64_t last_request_ = 0;
  std::map<uint64_t, PendingRequest> pending_;
  std::pmr::unordered_map<OperationPtr, LeaseUser> operations_{recycler()};
  /// By the grant's name, and by its id, so that a recall looks at no other lease or operation.
  Leases leases_;
  std::multimap<GrantId, Leases::iterator> leases_by_id_;
  /// Operations that wait for a lease, which has been asked for.
  std::map<std::string, std::list<OperationPtr>> opening_;
  /// Operations whose lease has been recalled, and that have yet to be told.
  LeaseUsers recalled_;
};

}  // namespace towline
