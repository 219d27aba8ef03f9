#pragma once

#include <deque>
#include <mutex>

#include <towline/transport/initiator/bounce_buffer.hpp>
#include <towline/transport/initiator/ring_allocator.hpp>

namespace towline {

class Connection;
class Pipeline;

/// What one connection needs to move the memory of devices: a pinned ring at each end, made on
/// first use, and the pipelines that take turns in them. A chunk has the same slot in both rings.
///
/// No ring is shared between connections, so a peer that stalls holds up no other, and a write of
/// its that lands late can harm no one.
class Staging {
 public:
  /// `connection` owns this.
  explicit Staging(Connection& connection) : connection_(connection) {}

  // Any thread may call these.

  /// The local ring, as a batch with no plan that the link has prepared. May block, the first time.
  std::shared_ptr<const Batch> local_ring(Direction direction, Device& device);
  /// The connection has closed: gives up the rings.
  void close();

  // The rest belong to the runtime's device loop.

  /// Gives the pipeline slots, in its turn, for as long as it wants them.
  void enqueue(std::shared_ptr<Pipeline> pipeline);
  void release(Region slot);
  /// Hands out what slots there are. Call it too when a pipeline has stopped wanting any.
  void assign_slots();
  /// Null until a pipeline has needed it.
  std::shared_ptr<const Lease> remote_ring() const;

 private:
  using Queue = std::deque<std::shared_ptr<Pipeline>>;

  /// False if no pipeline wants a slot, or the first cannot have one yet.
  bool assign_one_slot(Queue& queue, RingAllocator::Area area);
  void ask_for_ring(const std::shared_ptr<Pipeline>& requester);
  void keep_ring(std::shared_ptr<const Lease> ring);

  Connection& connection_;
  BounceBuffer local_ring_;

  mutable std::mutex mutex_;
  bool closed_ = false;
  std::shared_ptr<const Lease> remote_ring_;

  RingAllocator slots_;
  Queue urgent_;
  Queue bulk_;
  bool asking_for_ring_ = false;
};

}  // namespace towline
