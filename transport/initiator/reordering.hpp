#pragma once

#include <boost/container/static_vector.hpp>

#include <mutex>

#include <towline/storage/layout/strided_copy.hpp>
#include <towline/transport/initiator/connection.hpp>
#include <towline/transport/initiator/split_transfer.hpp>

namespace towline {

/// A reorder plan says how a batch between host memories moves when part of it transposes.
/// TransferSpec makes it while it plans, and keeps it for later runs.
struct ReorderPlan {
  /// Returns null if the link moves the batch faster as it is. It may block, to register the
  /// buffer. Throws ResourceError if there is no memory for the buffer.
  static std::shared_ptr<const ReorderPlan> make(const Batch& batch, const Lease& lease,
                                                 Connection& connection, bool urgent);

  /// The parts of the batch that go through the buffer. Each fits in a slot.
  std::vector<StridedCopy> tiles;
  std::shared_ptr<const Batch> buffer;
  /// The part of the batch that goes straight to its place. It is null if there is no such part.
  std::shared_ptr<const Batch> direct;
};

/// A reordering moves a batch that has a ReorderPlan. The link moves each tile between the grant
/// and a slot of the connection's ReorderBuffer, in the grant's order and so in long pieces. A tile
/// is transposed between its slot and local memory while other tiles are on the link.
///
/// An Operation starts the reordering, and the ReorderBuffer gives it slots. Any thread may use it.
/// A large tile may be transposed on a worker, and any other on the thread that has it in hand.
class Reordering final : public SplitTransfer, public std::enable_shared_from_this<Reordering> {
  /// A leg carries the tiles of one slot, or else the whole of the plan's direct batch.
  struct ReorderLegFields {
    /// The copies between the slot and local memory, and the room that they take in the slot.
    std::vector<StridedCopy> copies;
    uint64_t bytes = 0;
    /// True once the link has finished with the leg. `mutex_` guards it.
    bool has_moved = false;
  };

  using ReorderLeg = Leg<Reordering, ReorderLegFields>;
  using LegPtr = std::shared_ptr<ReorderLeg>;

 public:
  using SplitTransfer::SplitTransfer;

  void start(std::shared_ptr<const ReorderPlan>&& plan);
  void stop(const Status& why) override;
  void on_leg_moved(const LegPtr& leg, const Status& status);

  /// Starts a leg in a slot from the ReorderBuffer, and later releases the slot. Returns true if
  /// the transfer needs another slot.
  bool start_leg(Region slot);

 private:
  LegPtr make_leg(std::span<const StridedCopy> tiles, Region slot);
  void reorder(const LegPtr& leg);
  void send(const LegPtr& leg);
  /// Ends a leg that may still hold its batch and the lease.
  void end_leg(ReorderLeg& leg, const Status& status);
  /// Ends one of the parts that `under_way_` counts, and releases its slot if it has one.
  void end_part(Region slot, const Status& status);
  void settle(std::unique_lock<std::mutex> lock);

  ReorderBuffer& buffer_ = connection_->reorder_buffer(urgent_);
  /// The plan, the batch and the lease do not change while a leg is under way, and so need no lock.
  std::shared_ptr<const ReorderPlan> plan_;

  /// This lock guards the members below it, and also `on_moved_` and `failure_`.
  std::mutex mutex_;
  std::span<const StridedCopy> unstarted_;
  /// The number of legs that have begun and not ended, plus one for the call of `start`.
  size_t under_way_ = 1;
  boost::container::static_vector<LegPtr, ReorderBuffer::kSlots + 1> on_link_;
};

}  // namespace towline
