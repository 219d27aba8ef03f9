#pragma once

#include <atomic>
#include <map>

#include <towline/transport/control/channel.hpp>
#include <towline/transport/target/server.hpp>

namespace towline {

class SessionRing;

/// The owner's side of one peer's Connection. It belongs to the control thread.
class Session : public std::enable_shared_from_this<Session> {
 public:
  Session(Server& server, AuthenticatedSocket incoming);

  SessionId id() const { return id_; }
  /// Whether the peer proved only the readers' token.
  bool is_reader() const { return reader_; }

  void start();
  /// Takes a data stream that joined this session.
  void adopt(Descriptor stream);
  /// Asks the peer to release a grant, if it holds it.
  void recall(GrantId grant);
  /// Fences the peer, telling it why, and returns its leases.
  void close(const std::string& reason);

 private:
  class LeaseTable;
  /// Answers a call that its service deferred, given the outcome of the event that it waited for.
  using DeferredCall = std::function<void(const Status&)>;
  /// The last step of a request, on the control thread. It returns the reply.
  using Finish = std::function<std::string()>;

  void handle(Message message);
  /// Counts a request against the peer's allowance while the result lives, or throws.
  std::shared_ptr<void> admit(const Message& request);
  /// Runs `work`, which may block, on a worker once `ready` has ended. No thread waits for `ready`.
  void answer_later(const Message& request, std::function<Finish()> work,
                    const std::optional<Event>& ready = {});
  /// Calls `resume(session, outcome)` on the control thread once `ready` has ended, if the session
  /// still exists.
  template <class Resume>
  void resume_after(const Event& ready, Resume resume);
  void link(const Message& request);
  void fence(const Message& request);
  void open(const Message& request);
  /// On a worker: makes the grant reachable. What it returns lends it.
  Finish offer(const std::shared_ptr<ExposedGrant>& exposed, const std::string& backend);
  void open_ring(const Message& request);
  void stage(const Message& request);
  /// Off this thread, since freeing a tensor can need an interpreter's lock.
  void release_mapped_buffers(GrantId unmapped);
  void verify_checksum(const Message& request);
  void take_notice(Message request);
  void call(Message request);
  /// Through `calls_`.
  void answer_call_after(const Event& ready, DeferredCall call);
  void reply(uint64_t id, const Status& status, std::string body = {});

  Server& server_;
  SessionId id_;
  const bool reader_;
  /// The address that the initiator dialed from, for the debug log.
  const std::string peer_;
  Channel channel_;
  std::atomic<bool> closed_ = false;
  /// By backend and slot.
  std::map<std::pair<std::string, uint32_t>, std::unique_ptr<TargetEndpoint>> endpoints_;
  std::shared_ptr<LeaseTable> leases_;
  /// The ring that the peer has on lease, if any. That lease keeps the pages.
  GrantId ring_{};
  std::weak_ptr<SessionRing> ring_pages_;
  /// The buffers of each grant that the peer may have mapped.
  std::multimap<GrantId, std::vector<std::shared_ptr<Allocation>>> mappable_;
  /// Those that the peer's NIC may have written to.
  std::set<Device*> written_by_nic_;
  /// Requests that wait for an event, by a number of their own.
  std::map<uint64_t, Task> deferred_;
  uint64_t last_deferred_ = 0;
  /// Requests run in order, and calls in an order of their own. So one peer never has more than
  /// two of the workers.
  std::function<bool(Task)> requests_;
  std::function<bool(Task)> calls_;
  std::atomic<uint64_t> unanswered_bytes_ = 0;
  std::map<std::string, std::unique_ptr<Service>, std::less<>> services_;
  /// By a number of their own. Only touched through `calls_`.
  std::map<uint64_t, DeferredCall> deferred_calls_;
  uint64_t last_deferred_call_ = 0;
};

}  // namespace towline
