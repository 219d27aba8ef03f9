#pragma once

#include <deque>
#include <map>
#include <mutex>

#include <towline/transport/initiator/bounce_buffer.hpp>

namespace towline {

class Connection;
class Pipeline;

/// Staging holds what one connection needs to move device memory: a pinned ring at each end, made
/// on first use, and the queues of pipelines that take turns in the rings. A chunk has the same
/// slot in both rings. Pipeline calls it on the device thread, and DevicePathSelector has the local
/// ring made while a batch is planned.
///
/// No ring is shared between connections. So a peer that stalls holds up no other peer, and a write
/// that lands late cannot harm another peer's transfer.
class Staging {
 public:
  /// `connection` owns this object.
  explicit Staging(Connection& connection) : connection_(connection) {}

  // Any thread may call these two.

  /// Returns the local ring, as a batch with no plan that the link has prepared. The first call may
  /// block.
  std::shared_ptr<const Batch> local_ring(Direction direction, Device& device);
  /// Drops both rings, once the connection has closed.
  void close();

  // The rest belong to the device thread.

  /// Gives the pipeline slots, in its turn, for as long as it needs them.
  void enqueue(std::shared_ptr<Pipeline> pipeline);
  void release(Region slot);
  /// Hands out the free slots. Call it also when a pipeline has stopped needing slots.
  void assign_slots();
  /// Returns the lease on the target's ring, or null until a pipeline has needed it.
  std::shared_ptr<const Lease> remote_ring() const;

 private:
  using Queue = std::deque<std::shared_ptr<Pipeline>>;
  /// The part of the ring that a slot may come from. The last chunk is the reserve, which is kept
  /// for urgent transfers.
  enum class RingArea : uint8_t { kBulk, kReserve, kAll };

  /// Takes the first free range of `area` that holds `size` bytes, if there is one. Slots vary in
  /// size, so that many small chunks can be under way at once.
  std::optional<Region> take_slot(uint64_t size, RingArea area);
  /// Gives a slot to the first pipeline of `queue`. Returns false if no pipeline needs one, or if
  /// the first cannot have one yet.
  bool assign_one_slot(Queue& queue, RingArea area);
  /// Returns the size of each ring: a chunk for each that the link moves at once, six for the other
  /// stages and the messages between them, and the reserve.
  uint64_t ring_bytes() const;

  void ask_for_ring(const std::shared_ptr<Pipeline>& requester);
  void keep_ring(std::shared_ptr<const Lease> ring);

  Connection& connection_;
  BounceBuffer local_ring_;

  mutable std::mutex mutex_;
  bool closed_ = false;
  std::shared_ptr<const Lease> remote_ring_;

  /// The slots that are in use, and the area that each was taken from.
  std::map<Region, RingArea> slots_;
  Queue urgent_;
  Queue bulk_;
  bool asking_for_ring_ = false;
};

}  // namespace towline
