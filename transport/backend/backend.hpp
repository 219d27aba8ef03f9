#pragma once

#include <functional>
#include <set>
#include <string>

#include <towline/common/descriptor.hpp>
#include <towline/transport/backend/backlog.hpp>
#include <towline/transport/backend/counters.hpp>
#include <towline/transport/backend/footprint.hpp>
#include <towline/transport/event.hpp>
#include <towline/transport/options.hpp>

// What a backend implements. It follows RDMA: memory is exported as keys, slices are one-sided,
// and destroying the owner's end is the fence. Names, planning, scheduling, deadlines, checksums
// and notices are the control layer's work.

namespace towline {

/// The owner's side of a Lease. Revoking waits until every reference has been dropped.
struct TargetLease {
  Memory memory;
  bool writable = false;
  /// From `Backend::export_memory`.
  std::any hold;
  /// Null unless the memory has gaps, which the peer must not reach.
  std::shared_ptr<const Footprint> footprint = {};

  /// Whether the peer may need the owner's ring to reach it.
  bool may_be_staged() const { return memory.on_device() || footprint; }
};

/// A grant, as a backend is asked to make it reachable.
struct GrantedMemory {
  Memory memory;
  bool writable = false;
  /// The bytes of `memory` that are granted. Null if all of them are.
  std::shared_ptr<const Footprint> footprint = {};
  /// The grant's lifetime, as an allocation of no bytes that dies when the grant is revoked. A key
  /// that depends on it does not outlive the grant. Null if keys may outlive it.
  std::shared_ptr<Allocation> lifetime = {};

  /// The shared allocations, and those of devices, of which every byte is granted or is the
  /// allocation's own padding. A peer can be given a mapping only of a whole allocation.
  std::set<const Allocation*> whole_allocations() const;
};

/// The initiator's data path to one peer: carriers that take slices from the peer's backlog.
/// Any thread may use it.
class Link {
 public:
  virtual ~Link() = default;

  /// The path, for people: "2 streams", "mlx5_0 port 1, GID 3".
  virtual std::string describe() const = 0;

  /// Reads the keys of a grant that has `size` bytes. On the control thread.
  virtual std::any import_keys(std::string_view keys, uint64_t size) = 0;

  /// For `Peer::map`, by what `import_keys` gave.
  virtual std::shared_ptr<Allocation> map(const std::any& /*keys*/) {
    throw NotFoundError("only the backend shm can map a peer's memory");
  }

  /// For `Peer::registers_memory`.
  virtual bool registers_memory() const { return false; }

  /// Fills in the batch's `hold` and `near`. May block, to register.
  virtual void prepare(Batch& /*batch*/) {}

  /// The backlog has work. A tiny job may be started, and even ended, before this returns.
  virtual void wake(WakeScope scope) = 0;
  /// A thread is about to wait for a tiny job, and may be kept for a moment to see to it.
  virtual void attend(const Event& /*ended*/) {}
  /// Another link has taken over: takes no more slices until it is woken.
  virtual void rest() {}

  /// `job` has failed. Drops its slices now, if that can be done without waiting for them.
  virtual void abandon(const std::shared_ptr<Job>& /*job*/) {}

  /// The backlog has been closed. Drops every slice, and frees the link's resources.
  virtual void close() = 0;
};

/// What the control layer lends to `Backend::connect`. Call these with no lock held.
struct LinkSetup {
  using OnAnswer = std::function<void(Status, std::string answer)>;

  /// A link has at most this many inlets at the owner, each in a slot of its own.
  static constexpr uint32_t kSlots = 64;

  /// The owner's address, for messages.
  std::string peer;
  std::shared_ptr<Backlog> backlog;
  /// Hands an offer to the peer's `Backend::accept`, and the inlet's answer to a callback that must
  /// not block. The inlet replaces any other in that slot.
  std::function<void(uint32_t slot, std::string_view offer, OnAnswer)> offer;
  /// Has the inlet in a slot destroyed. The callback gets an error only if the connection closed.
  std::function<void(uint32_t slot, OnAnswer)> fence;
  /// Dials an authenticated socket, which the peer hands to `TargetEndpoint::adopt`.
  std::function<Descriptor()> open_stream;
  /// The link has no carrier left, for this reason, but may mend; or, with no error, has mended.
  std::function<void(Status)> on_reach;
  /// The link is broken for good. Call it before any slice is dropped. It calls `Link::close`.
  std::function<void(Status)> on_failure;

  /// Makes an offer for the first slot, and waits for the answer.
  std::string exchange(std::string_view first_offer) const;
};

/// Memory made reachable: the keys for peers, and what keeps them valid.
struct ExportedKeys {
  std::string keys;
  std::any hold;
  /// Why keys cannot confine a peer to the grant, which then goes through the owner's ring. Empty
  /// if they can.
  std::string obstacle = {};
};

/// The owner's end of a link, or of one of its rails. Once made, it belongs to the control thread.
///
/// Destroying it fences the peer: from then on memory is only written under a TargetLease still
/// held, and only such a read succeeds.
class TargetEndpoint {
 public:
  virtual ~TargetEndpoint() = default;
  virtual std::string answer() const = 0;
  /// May take a socket that joined the session.
  virtual void adopt(Descriptor& /*stream*/) {}
  /// `lent` is about to go to the peer. Sends ahead whatever its keys cannot hold.
  virtual void announce(ExportedKeys& /*exported*/) {}
};

/// The grants that one peer holds. Any thread may use it.
class TargetLeases {
 public:
  virtual ~TargetLeases() = default;
  /// Null unless the peer holds that grant.
  virtual std::shared_ptr<const TargetLease> find(GrantId grant) = 0;
  /// The list is in the reserve, so that an inlet can ask for it while it is destroyed.
  virtual std::pmr::vector<std::shared_ptr<const TargetLease>> all() = 0;
};

/// What the control layer lends to `Backend::accept`. Any thread may use it.
struct TargetEndpointSetup {
  uint32_t slot = 0;
  std::string offer;
  std::shared_ptr<TargetLeases> loans;
  /// Ends the session.
  std::function<void(Status)> on_failure;
  std::string peer;
};

/// One way to move bytes. Any thread may use it.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Blocks until the link has been shown to work, or throws the reason.
  virtual std::shared_ptr<Link> connect(const LinkSetup& setup) = 0;
  /// May block, to find a route.
  virtual std::unique_ptr<TargetEndpoint> accept(const TargetEndpointSetup& setup) = 0;
  /// May block, to register.
  virtual ExportedKeys export_memory(const GrantedMemory& granted) = 0;

  /// Probes whether the backend can move a device's memory where it lies, and says by what means;
  /// or throws the reason why not. Only memory that has passed is given to the calls above. May
  /// block.
  virtual std::string reach(Device& /*device*/) {
    throw NotFoundError("it moves only host memory");
  }

  /// Whether every peer is on this host, and so could map a device's memory.
  virtual bool stays_on_one_host() const { return false; }

  /// Joins the backend's threads. Every link has been closed and every inlet destroyed.
  virtual void stop() = 0;
};

/// Makes a backend, or throws the reason why it cannot work here: NotFoundError if the machine
/// simply lacks the hardware. Both arguments outlive the backend.
using BackendFactory = std::unique_ptr<Backend> (*)(const AgentOptions&, Counters&);

}  // namespace towline
