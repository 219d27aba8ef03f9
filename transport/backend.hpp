#pragma once

#include <any>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include <towline/common/descriptor.hpp>
#include <towline/common/error.hpp>
#include <towline/storage/layout/layout.hpp>
#include <towline/storage/layout/plan.hpp>
#include <towline/transport/options.hpp>
#include <towline/transport/stats.hpp>

// What a backend implements. It follows RDMA: memory is exported as keys, batches are one-sided,
// and destroying the owner's end is the fence. Names, planning, deadlines and notices are the
// control layer's work.

namespace towline {

/// One exposure of memory. An agent never uses an id twice, so it is also the generation.
enum class GrantId : uint64_t {};

enum class Direction : uint8_t { kRead, kWrite };

/// The initiator's right to a peer's grant. Dropping the last reference tells the owner that this
/// side has nothing in flight, so hold one for as long as any request is unanswered.
struct Lease {
  GrantId grant{};
  bool writable = false;
  Layout layout;
  /// From `Link::import_keys`.
  std::any keys;
};

/// The owner's side of a Lease. Revoking waits until every reference has been dropped.
struct Loan {
  Memory memory;
  bool writable = false;
  /// From `Backend::export_memory`.
  std::any hold;
};

/// A batch of strided runs between local memory and one grant.
struct Batch {
  Direction direction = Direction::kRead;
  Memory local;
  std::shared_ptr<const Lease> lease;
  Plan plan;  ///< Never empty.
  std::function<void(Status)> on_end;

  uint64_t local_offset(const Piece& piece) const {
    return direction == Direction::kRead ? piece.destination : piece.source;
  }
  uint64_t remote_offset(const Piece& piece) const {
    return direction == Direction::kRead ? piece.source : piece.destination;
  }

  /// Call once, with no lock held: when every byte has landed, or after a failure when local memory
  /// is touched no more.
  void end(Status status) {
    local = {};
    lease = nullptr;
    std::exchange(on_end, nullptr)(std::move(status));
  }
};

/// The initiator's data path to one peer. Any thread may use it.
class Link {
 public:
  /// Ends a batch early with the given error, sparing the link's other batches.
  using Cancel = std::function<void(Status)>;

  virtual ~Link() = default;

  /// The path, for people: "2 streams", "mlx5_0 port 1, GID 3".
  virtual std::string describe() const = 0;

  /// Reads the keys of a grant that has `size` bytes.
  virtual std::any import_keys(std::string_view keys, uint64_t size) const = 0;

  /// Starts `batch`, behind those already submitted. Failures arrive through `Batch::end`.
  virtual Cancel submit(Batch batch) = 0;

  /// Ends every batch, present and future, with `why`, and frees the link's resources.
  virtual void close(Status why) = 0;
};

/// What the control channel lends to `Backend::connect`.
struct LinkSetup {
  /// Hands an offer to the peer's `Backend::accept`, and returns the inlet's answer.
  std::function<std::string(std::string offer)> exchange;
  /// Dials an authenticated socket, which the peer hands to `Inlet::adopt`.
  std::function<Descriptor()> open_stream;
  /// For when the link breaks later on. Call it with no lock held, before any lease is dropped.
  /// It calls `Link::close`.
  std::function<void(Status)> on_failure;
};

/// The owner's end of one peer's link. Once made, it belongs to the control thread.
///
/// Destroying it fences the peer: from then on memory is only touched under a Loan still held.
class Inlet {
 public:
  virtual ~Inlet() = default;
  virtual std::string answer() const = 0;
  virtual void adopt(Descriptor /*stream*/) {}
};

/// What the control channel lends to `Backend::accept`. Any thread may call these.
struct InletSetup {
  std::string offer;
  /// Null unless the peer holds that grant.
  std::function<std::shared_ptr<const Loan>(GrantId)> find_loan;
  std::function<void(Status)> on_failure;
};

/// Memory made reachable: the keys for peers, and what keeps them valid.
struct Export {
  std::string keys;
  std::any hold;
};

/// One way to move bytes. Any thread may use it.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Blocks until the link has been shown to work, or throws the reason.
  virtual std::shared_ptr<Link> connect(const LinkSetup& setup) = 0;
  /// May block, to find a route.
  virtual std::unique_ptr<Inlet> accept(const InletSetup& setup) = 0;
  /// May block, to register.
  virtual Export export_memory(const Memory& memory, bool writable) = 0;

  /// Joins the backend's threads. Every link has been closed and every inlet destroyed.
  virtual void stop() = 0;
};

/// Makes a backend, or throws the reason why it cannot work here: NotFoundError if the machine
/// simply lacks the hardware. Both arguments outlive the backend.
using BackendFactory = std::unique_ptr<Backend> (*)(const AgentOptions&, Counters&);

}  // namespace towline
