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

/// A connection is the initiator's side of a session, and the state behind a Peer. It holds the
/// control channel, the route, and the leases on the target's grants.
///
/// `Agent::connect` creates it, and Operation, Pipeline and Reordering reach the route through it.
/// Peer and Prepared start transfers on the user's thread, which spares a small transfer a change
/// of thread. Replies and recalls arrive on the control thread, and a transfer that had to wait is
/// launched on a worker. So the connection has a lock, and calls nothing while it holds that lock.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  using OnReply = std::function<void(Status, std::string body)>;
  using OperationPtr = std::shared_ptr<Operation>;

  /// The limit on transfers that have been started and have not ended.
  static constexpr size_t kMaxOperations = size_t{1} << 20U;

  /// Blocks until the control channel is up. The connection then lives until it is closed.
  static std::shared_ptr<Connection> dial(const std::shared_ptr<Runtime>& runtime,
                                          const Address& address);
  Connection(std::shared_ptr<Runtime> runtime, std::string address, AuthenticatedSocket dialed);

  const std::string& address() const { return address_; }
  Runtime& runtime() const { return *runtime_; }
  /// Returns the route, which must be established before any call of `start`.
  Route& route() { return route_; }
  DevicePathSelector& device_paths() { return device_paths_; }
  Staging& staging() { return staging_; }
  /// Returns a buffer for transposing. Urgent transfers have their own, so that they never wait for
  /// a bulk transfer's slot.
  ReorderBuffer& reorder_buffer(bool urgent) { return reorder_buffers_.at(urgent ? 1 : 0); }
  bool is_open() const { return !runtime_->control().inherited() && closure().ok(); }
  /// Returns why the connection has closed, or an ok status while it is open.
  Status closure() const;

  /// Submits a transfer, and returns a handle that keeps `keeper` alive.
  Transfer start(std::shared_ptr<TransferSpec>&& spec, RunOptions options,
                 std::shared_ptr<const void> keeper,
                 Operation::OperationGoal goal = Operation::OperationGoal::kMove);
  /// Forgets an operation that has ended.
  void retire(const OperationPtr& operation);

  /// Sends one of the requests of control/requests.hpp. `on_reply` runs once, and does so on the
  /// control thread if the target answers. If this call throws, `on_reply` never runs.
  template <class Request>
  void request(const Request& body, OnReply on_reply) {
    send_request(Request::kKind, encode(body), std::move(on_reply));
  }
  /// Turns a LeaseReply into a lease that sends its release when the last reference is dropped. The
  /// target already counts the lease, so it is released even if it fails to parse.
  std::shared_ptr<const Lease> parse_lease(std::string_view body);
  /// Returns the lease that this side has on a grant, or null. It does not ask for one.
  std::shared_ptr<const Lease> held_lease(std::string_view name) const;

  /// Dials a data socket that joins this session. It blocks.
  Descriptor open_stream() const;

  void close(const Status& why);
  void close_when_idle();

 private:
  struct ReleasingLease;

  /// A live operation's entry in the list of a lease's users. Destroying the entry unlinks it.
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
  /// Calls `resolve` on a worker once `gate` has succeeded, or aborts the operation if it fails.
  void resolve_after(const Event& gate, const OperationPtr& operation);
  /// Launches the operation, now or once its lease has arrived, or else ends it.
  void resolve(const OperationPtr& operation);
  void find_lease(const OperationPtr& operation);
  /// Requests a lease on behalf of the first `waiters` operations that wait for it.
  void open(const std::string& name, size_t waiters);
  void opened(const std::string& name, size_t waiters, Status status, std::string_view body);
  /// Adds a lease to both indexes. If this throws, nothing has changed.
  void list_lease(const std::string& name, const std::shared_ptr<const Lease>& lease);
  void recall(GrantId grant);
  /// Releases a lease that was never used. `body` need only reach the end of the grant's id.
  void decline_lease(std::string_view body);
  /// Unmaps the grant's buffers and releases the lease, once nothing refers to it.
  void end_lease(const Lease& lease);
  /// Sends kRelease or kUnmapped for a grant, unless the connection has failed.
  void send_lease_message(MessageKind kind, GrantId grant);

  const std::shared_ptr<Runtime> runtime_;
  const std::string address_;
  const Address remote_;
  const SessionId session_;
  Channel channel_;
  Route route_;
  DevicePathSelector device_paths_;
  Staging staging_;
  std::array<ReorderBuffer, 2> reorder_buffers_;
  /// Runs tasks on the workers in order, so that transfers that had to wait keep their order.
  const std::function<bool(Task)> strand_;

  mutable std::mutex mutex_;
  Status closed_;
  bool close_when_idle_ = false;
  uint64_t last_request_ = 0;
  std::map<uint64_t, PendingRequest> pending_;
  std::pmr::unordered_map<OperationPtr, LeaseUser> operations_{recycler()};
  /// The leases, indexed by the grant's name and by its id, so that a recall looks at no other
  /// lease or operation.
  Leases leases_;
  std::multimap<GrantId, Leases::iterator> leases_by_id_;
  /// The operations that wait for a lease that has been requested, by the grant's name.
  std::map<std::string, std::list<OperationPtr>> opening_;
  /// The operations whose lease has been recalled, and that have yet to be told.
  LeaseUsers recalled_;
};

}  // namespace towline
