#pragma once

#include <boost/container/static_vector.hpp>

#include <mutex>

#include <towline/storage/layout/strided_copy.hpp>
#include <towline/transport/initiator/reorder_buffer.hpp>

namespace towline {

class Connection;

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
class Reordering : public std::enable_shared_from_this<Reordering> {
 public:
  /// As `Job::moved`.
  using OnMoved = std::function<void(const Status&)>;

  Reordering(std::shared_ptr<Connection> connection, std::shared_ptr<const Batch> batch,
             std::shared_ptr<const ReorderPlan> plan, std::shared_ptr<const Lease> lease,
             bool urgent, OnMoved on_moved);

  void start();
  /// Starts no more tiles, and ends with `why` once none is under way.
  void stop(const Status& why);

  /// For the buffer: takes a slot, to be given back. Returns whether it wants another.
  bool fill(Region slot);

 private:
  class Leg;
  using LegPtr = std::shared_ptr<Leg>;

  LegPtr make_leg(std::span<const StridedCopy> tiles, Region slot);
  void reorder(const LegPtr& leg);
  void send(const LegPtr& leg);
  void on_back(const LegPtr& leg, const Status& status);
  /// Ends one of the things that `under_way_` counts.
  void end_part(Region slot, const Status& status);
  void settle(std::unique_lock<std::mutex> lock);

  const std::shared_ptr<Connection> connection_;
  ReorderBuffer& buffer_;
  const bool urgent_;

  // These stay as they are while anything is under way, and are dropped at the end.
  std::shared_ptr<const Batch> batch_;
  std::shared_ptr<const ReorderPlan> plan_;
  std::shared_ptr<const Lease> lease_;

  std::mutex mutex_;
  OnMoved on_moved_;
  std::span<const StridedCopy> unstarted_;
  /// The legs that have begun and not ended, and the call of `start`.
  size_t under_way_ = 1;
  boost::container::static_vector<LegPtr, ReorderBuffer::kSlots + 1> on_link_;
  Status failure_;
};

}  // namespace towline
