#pragma once

#include <atomic>
#include <map>

#include <towline/transport/control/channel.hpp>
#include <towline/transport/target/server.hpp>

namespace towline {

class FetchedWrites;
class SessionRing;

/// A session is the target's side of one initiator's Connection. It answers the requests of the
/// control channel, and holds the initiator's endpoints and leases. Server creates and calls it on
/// the control thread, to which it belongs. Work that may block runs on workers, and staging copies
/// run on the device thread.
class Session : public std::enable_shared_from_this<Session> {
 public:
  Session(Server& server, AuthenticatedSocket incoming);

  SessionId id() const { return id_; }
  /// Returns true if the initiator proved only the readers' token.
  bool is_reader() const { return reader_; }

  void start();
  /// Hands a data stream that has joined this session to the endpoint that wants it.
  void adopt(Descriptor stream);
  /// Asks the initiator to release a grant, if it holds a lease on that grant.
  void recall(GrantId grant);
  /// Tells the initiator why the session ends, fences it, and drops its leases.
  void close(const std::string& reason);

 private:
  class LeaseTable;
  /// The last step of a request, which runs on the control thread and returns the reply's body.
  using Finish = std::function<std::string()>;

  void handle(Message message);
  /// Counts a request against the limit on unanswered bytes for as long as the result lives. Throws
  /// ResourceError if that limit is reached.
  std::shared_ptr<void> admit(const Message& request);
  /// Returns a task that runs `work`, and has the control thread finish the request and reply.
  Task make_answer(const Message& request, std::function<Finish()> work);
  /// Runs `work`, which may block, on a worker once `ready` has ended. No thread waits for `ready`.
  void answer_later(const Message& request, std::function<Finish()> work,
                    const std::optional<Event>& ready = {});
  /// Returns a callback that any thread may call with a status. It has the control thread call
  /// `action(session, status)`, if the session still exists.
  template <class Action>
  auto on_control_thread(Action action);
  void link(const Message& request);
  void fence(const Message& request);
  void open(const Message& request);
  /// Exports the grant, on a worker. The step that it returns creates the lease.
  Finish offer(const std::shared_ptr<ExposedGrant>& exposed, const std::string& backend);
  void open_ring(const Message& request);
  void stage(const Message& request);
  void fetch_write(Message request);
  void unmap_source(const Message& request);

  /// Maps a write's source and has the device thread queue its copy. It runs on a worker.
  void start_fetch(const Message& request, FetchedWrites& sources,
                   const std::function<bool()>& is_fenced, const std::shared_ptr<void>& admitted);
  /// Drops the buffers on a worker, since freeing a tensor can need an interpreter's lock.
  void release_mapped_buffers(GrantId unmapped);
  void verify_checksum(const Message& request);
  void take_notice(Message request);
  void call(Message request);
  /// Passes a call to its service, in a task of `calls_`. A call that the service defers holds
  /// `admitted` until it has been answered.
  void serve_call(const Message& request, const std::shared_ptr<void>& admitted);
  /// Sends the reply to a request, or a refusal if `status` is an error. Any thread may call it.
  void reply(uint64_t id, const Status& status, std::string body = {});

  Server& server_;
  SessionId id_;
  const bool reader_;
  /// The address that the initiator dialed from, for the debug log.
  const std::string peer_;
  Channel channel_;
  std::atomic<bool> closed_ = false;
  /// The target's ends of the initiator's links, by backend and slot.
  std::map<std::pair<std::string, uint32_t>, std::unique_ptr<TargetEndpoint>> endpoints_;
  std::shared_ptr<LeaseTable> leases_;
  /// The ring on which the initiator holds a lease, if any. That lease keeps the pages alive.
  GrantId ring_{};
  std::weak_ptr<SessionRing> ring_pages_;
  /// The buffers of each grant that the initiator may have mapped.
  std::multimap<GrantId, std::vector<std::shared_ptr<Allocation>>> mappable_;
  /// This is null until the initiator has asked the target to fetch a write.
  std::shared_ptr<FetchedWrites> fetched_writes_;
  /// The devices that the initiator's NIC may have written to.
  std::set<Device*> written_by_nic_;
  /// The requests that wait for an event, each under a number of its own.
  std::map<uint64_t, Task> deferred_;
  uint64_t last_deferred_ = 0;
  /// These are two strands on the workers. Requests run in order on one, and service calls on the
  /// other, so one initiator never occupies more than two workers.
  std::function<bool(Task)> requests_;
  std::function<bool(Task)> calls_;
  std::atomic<uint64_t> unanswered_bytes_ = 0;
  /// The initiator's instances of services, by name. Only tasks of `calls_` touch them.
  std::map<std::string, std::unique_ptr<Service>, std::less<>> services_;
  /// The calls that wait for an event, each under a number of its own. Each is a function that
  /// answers the call, given the event's outcome. Only tasks of `calls_` touch them.
  std::map<uint64_t, std::function<void(const Status&)>> deferred_calls_;
  uint64_t last_deferred_call_ = 0;
};

}  // namespace towline
