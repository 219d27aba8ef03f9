#pragma once

#include <map>
#include <unordered_map>

#include <towline/transport/control/channel.hpp>
#include <towline/transport/control/dialer.hpp>
#include <towline/transport/control/operation.hpp>

namespace towline {

/// The state behind a Peer: a control channel, a link, and the leases on the peer's grants.
/// Callers submit on their own threads, to spare small transfers a hop, so it has a lock; nothing
/// is called with that lock held.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  using OnReply = std::function<void(Status, std::string body)>;

  /// Blocks until the channel is up. It then lives until it is closed.
  static std::shared_ptr<Connection> dial(const std::shared_ptr<Runtime>& runtime,
                                          const Address& address);
  Connection(std::shared_ptr<Runtime> runtime, std::string address, Authenticated dialed);

  /// Blocks until the best backend that works on both sides is linked. Before any `start`.
  void establish_link();

  const std::string& address() const { return address_; }
  const std::string& backend() const { return backend_; }
  const std::string& route() const { return route_; }
  bool is_open() const;

  std::shared_ptr<Operation> start(Operation::Request request);

  /// `on_reply` runs once: on the control thread if the peer answers.
  void request(MessageKind kind, std::string body, OnReply on_reply);
  /// A `request` that waits, and throws the refusal.
  std::string ask(MessageKind kind, std::string body);

  void close(const Status& why);
  void close_when_idle();

 private:
  using OperationPtr = std::shared_ptr<Operation>;

  std::shared_ptr<Link> try_backend(const std::string& name);
  void handle(Message message);
  void resolve(const OperationPtr& operation);
  void opened(const std::string& name, Status status, std::string_view body);
  std::shared_ptr<const Lease> parse_lease(std::string_view body);
  void landed(const OperationPtr& operation);
  void recall(GrantId grant);
  void retire(const OperationPtr& operation);

  const std::shared_ptr<Runtime> runtime_;
  const std::string address_;
  const Address remote_;
  const SessionId session_;
  Channel channel_;
  const std::function<bool(Task)> in_order_;
  std::string backend_;
  std::string route_;

  mutable std::mutex mutex_;
  Status closed_;
  bool close_when_idle_ = false;
  std::shared_ptr<Link> link_;
  uint64_t last_request_ = 0;
  std::map<uint64_t, OnReply> awaited_;
  /// Each live operation, and the grant that it is moving bytes of, if any.
  std::unordered_map<OperationPtr, GrantId> operations_;
  std::unordered_map<std::string, std::shared_ptr<const Lease>> leases_;
  /// Operations that wait for a lease. The first is the one that asked for it.
  std::unordered_map<std::string, std::vector<OperationPtr>> opening_;
};

}  // namespace towline
