#pragma once

#include <boost/container/static_vector.hpp>

#include <mutex>

#include <towline/storage/layout/strided_copy.hpp>
#include <towline/transport/initiator/connection.hpp>
#include <towline/transport/initiator/split_transfer.hpp>

namespace towline {

/// How a batch between host memories moves when part of it transposes.
struct ReorderPlan {
  /// Null if the link is better off with the batch as it is. May block, to register. Throws
  /// ResourceError if there is no memory for the buffer.
  static std::shared_ptr<const ReorderPlan> make(const Batch& batch, Connection& connection,
                                                 bool urgent);

  /// The parts that go through the buffer. Each fits in a slot.
  std::vector<StridedCopy> tiles;
  std::shared_ptr<const Batch> buffer;
  /// What goes straight to its place. Null if nothing does.
  std::shared_ptr<const Batch> direct;
};

/// One run of a batch that has a ReorderPlan. The link moves each tile between the grant and a slot
/// of the connection's buffer, in the grant's order and so in long pieces. The tile is transposed
/// between the slot and local memory while others are on the link. Any thread may use it.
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

  /// For the buffer: takes a slot, to be given back. Returns whether it wants another.
  bool start_leg(Region slot);

 private:
  LegPtr make_leg(std::span<const StridedCopy> tiles, Region slot);
  void reorder(const LegPtr& leg);
  void send(const LegPtr& leg);
  /// Ends a leg that may still hold its batch and the lease.
  void end_leg(ReorderLeg& leg, const Status& status);
  /// Ends one of the things that `under_way_` counts.
  void end_part(Region slot, const Status& status);
  void settle(std::unique_lock<std::mutex> lock);

  ReorderBuffer& buffer_ = connection_->reorder_buffer(urgent_);
  /// The plan, the batch and the lease do not change while a leg is under way, and so need no lock.
  std::shared_ptr<const ReorderPlan> plan_;

  /// This lock guards the members below it, and also `on_moved_` and `failure_`.
  std::mutex mutex_;
  std::span<const StridedCopy> unstarted_;
  /// The legs that have begun and not ended, and the call of `start`.
  size_t under_way_ = 1;
  boost::container::static_vector<LegPtr, ReorderBuffer::kSlots + 1> on_link_;
};

}  // namespace towline
