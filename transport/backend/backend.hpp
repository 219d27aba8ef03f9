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
#include <towline/transport/peer.hpp>

// This file declares what a backend implements, and what the rest of the transport gives it to work
// with. The model is RDMA's: memory is exported as keys, slices are one-sided, and destroying the
// target's endpoint fences the initiator. Names, planning, deadlines, checksums and notices are not
// a backend's work.
//
// `Route` calls `Backend::connect` and uses the `Link`. `Connection` has the link import each
// lease's keys. `TransferSpec`, `DevicePathSelector`, `ReorderPlan` and `BounceBuffer` have it
// prepare batches while a transfer is planned. At the target, `Session` calls `Backend::accept` and
// owns the `TargetEndpoint`, and `LeaseOffer` calls `Backend::export_memory`. Each class says which
// threads may use it.

namespace towline {

/// The target's side of a `Lease`. Revoking a grant waits until every reference has been dropped.
struct TargetLease {
  Memory memory;
  bool writable = false;
  /// The `ExportedKeys::hold` that keeps the peer's keys valid.
  std::any hold;
  /// The bytes that the peer may reach. It is null unless the memory has gaps.
  std::shared_ptr<const Footprint> footprint = {};

  /// Returns true if the peer may need the target's staging ring to reach the memory.
  bool may_be_staged() const { return memory.on_device() || footprint; }
};

/// The memory of a grant, as `Backend::export_memory` receives it.
struct GrantedMemory {
  Memory memory;
  bool writable = false;
  /// The bytes of `memory` that are granted. It is null if all of them are.
  std::shared_ptr<const Footprint> footprint = {};
  /// An empty allocation that dies when the grant is revoked, so a key that depends on it does not
  /// outlive the grant. It is null if keys may outlive the grant.
  std::shared_ptr<Allocation> lifetime = {};

  /// Returns the shared and device allocations whose every byte is either granted or the
  /// allocation's own padding. Only these may be mapped, since a mapping exposes a whole
  /// allocation.
  std::set<const Allocation*> whole_allocations() const;
};

/// A link is a backend's connection from the initiator to one peer. Its paths (streams, queue pairs
/// or endpoints) take slices from the peer's backlog and move them. Any thread may use it.
class Link {
 public:
  virtual ~Link() = default;

  /// Describes the link for people, such as "2 streams" or "mlx5_0 port 1, GID 3".
  virtual std::string describe() const = 0;

  /// Parses the keys of a grant of `size` bytes, for `Lease::keys`. The control thread calls it.
  virtual std::any import_keys(std::string_view keys, uint64_t size) = 0;

  /// Implements `Peer::map`, given the result of `import_keys`.
  virtual std::shared_ptr<Allocation> map(const std::any& /*keys*/) {
    throw NotFoundError("only the backend shm can map a peer's memory");
  }

  /// Returns the read-only mapping that this process has of the whole grant, if it has one.
  virtual std::shared_ptr<Allocation> shared_mapping(const std::any& /*keys*/) { return nullptr; }

  /// Returns how many chunks the link needs at once to be kept busy, which sizes its rings.
  virtual uint64_t chunks_in_flight() const { return 1; }

  /// Implements `Peer::registers_memory`.
  virtual bool registers_memory() const { return false; }

  /// Implements `Peer::rails`.
  virtual std::vector<RailStatus> rails() const { return {}; }

  /// Fills in the batch's `hold`. It may block while it registers memory.
  virtual void prepare(Batch& /*batch*/) {}
  /// Chooses the rails for a prepared batch whose plan is final, by filling in its `affinity` and
  /// `stretches`. It does not block.
  virtual void steer(Batch& /*batch*/, const Lease& /*lease*/) {}

  /// Tells the link that the backlog has work. A tiny job may start, and even end, before this
  /// returns.
  virtual void wake(WakeScope scope) = 0;
  /// `Route` calls this on a thread that is about to wait for a tiny job. The link may poll on that
  /// thread for a moment.
  virtual void attend(const Event& /*ended*/) {}
  /// Stops taking slices until the next `wake`, because another link has taken over.
  virtual void rest() {}

  /// Drops the slices of a failed job at once, if that can be done without waiting for them.
  virtual void abandon(const std::shared_ptr<Job>& /*job*/) {}

  /// Drops every slice and frees the link's resources.
  virtual void close() = 0;
};

/// What `Route` gives to `Backend::connect`. Call its functions with no lock held.
struct LinkSetup {
  using OnAnswer = std::function<void(Status, std::string answer)>;

  /// A link has at most this many endpoints at the target, each in a slot of its own.
  static constexpr uint32_t kSlots = Rails().size();

  /// The target's address, for messages.
  std::string peer;
  std::shared_ptr<Backlog> backlog;
  /// Sends an offer to the peer's `Backend::accept`, and passes the new endpoint's answer to a
  /// callback, which must not block. The endpoint replaces any other in that slot.
  std::function<void(uint32_t slot, std::string_view offer, OnAnswer)> offer;
  /// Asks the target to destroy the endpoint in a slot. The callback gets an error only if the
  /// connection has closed.
  std::function<void(uint32_t slot, OnAnswer)> fence;
  /// Dials an authenticated socket, which the peer hands to `TargetEndpoint::adopt`.
  std::function<Descriptor()> open_stream;
  /// Reports, with the reason, that the link has lost its last path but may recover. An ok status
  /// reports that it has recovered.
  std::function<void(Status)> on_reach;
  /// Reports that the link is broken for good, which leads to `Link::close`. Call it before any
  /// slice is dropped.
  std::function<void(Status)> on_failure;

  /// Makes an offer for the first slot, and waits for the answer.
  std::string exchange(std::string_view first_offer) const;
};

/// The result of exporting memory: the keys for peers, and a hold that keeps them valid.
struct ExportedKeys {
  std::string keys;
  std::any hold;
  /// The reason why keys cannot confine a peer to the grant, or empty if they can. A grant with
  /// such an obstacle goes through the target's staging ring.
  std::string obstacle = {};
};

/// The target's end of a link, or of one of its rails. Once made, it belongs to the control thread.
///
/// Destroying it fences the peer. From then on the peer can write memory, or read it successfully,
/// only under a `TargetLease` that the backend still holds.
class TargetEndpoint {
 public:
  virtual ~TargetEndpoint() = default;
  /// Returns the reply to the initiator's offer.
  virtual std::string answer() const = 0;
  /// Offers the endpoint a socket that has joined the session. It may take the socket or leave it.
  virtual void adopt(Descriptor& /*stream*/) {}
  /// `Session` calls this just before `exported` goes to the peer. The endpoint can then send
  /// anything that cannot be encoded in the keys, such as file descriptors.
  virtual void announce(ExportedKeys& /*exported*/) {}

  /// On a backend that stays on one host, returns a function that any thread may call. It turns
  /// true once the initiator has closed the link, and so may be reusing its memory.
  virtual std::function<bool()> initiator_fence() const { return {}; }
};

/// The grants that one peer holds. Any thread may use it.
class TargetLeases {
 public:
  virtual ~TargetLeases() = default;
  /// Returns null unless the peer holds a lease on that grant.
  virtual std::shared_ptr<const TargetLease> find(GrantId grant) = 0;
  /// Returns every lease. The list is allocated from `reserve()`, so that an endpoint's destructor
  /// can ask for it when the heap has run out.
  virtual std::pmr::vector<std::shared_ptr<const TargetLease>> all() = 0;
};

/// What `Session` gives to `Backend::accept`. Any thread may use it.
struct TargetEndpointSetup {
  uint32_t slot = 0;
  std::string offer;
  std::shared_ptr<TargetLeases> leases;
  /// Ends the session.
  std::function<void(Status)> on_failure;
  /// The initiator's address, for the debug log.
  std::string peer;
};

/// A backend is one way to move bytes, such as TCP or verbs. `Runtime` makes each one on first use.
/// Any thread may use it.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Blocks until the link has been shown to work, or throws the reason.
  virtual std::shared_ptr<Link> connect(const LinkSetup& setup) = 0;
  /// Makes the target's endpoint for an offer. It runs on a worker, or on a thread of its own if
  /// the catalog says that it may wait for the network.
  virtual std::unique_ptr<TargetEndpoint> accept(const TargetEndpointSetup& setup) = 0;
  /// Makes memory reachable by peers. It runs on a worker, and may block to register.
  virtual ExportedKeys export_memory(const GrantedMemory& granted) = 0;

  /// Probes whether the backend can move a device's memory without staging. Returns the means, such
  /// as "dma-buf", or throws the reason why it cannot. The calls above get a device's memory only
  /// after this has succeeded. It may block.
  virtual std::string reach(Device& /*device*/) {
    throw NotFoundError("it moves only host memory");
  }

  /// Names the ports that carry a device's memory. Call it only after `reach` has succeeded.
  virtual std::vector<std::string> ports_near(Device& /*device*/) { return {}; }

  /// Returns true if every peer is on this host, and so could map a device's memory.
  virtual bool stays_on_one_host() const { return false; }

  /// Joins the backend's threads. Call it after every link is closed and every endpoint destroyed.
  virtual void stop() = 0;
};

/// Makes a backend, or throws the reason why it cannot work here: NotFoundError if the machine
/// simply lacks the hardware. Both arguments outlive the backend.
using BackendFactory = std::unique_ptr<Backend> (*)(const AgentOptions&, Counters&);

}  // namespace towline
