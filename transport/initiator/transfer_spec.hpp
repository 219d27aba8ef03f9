#pragma once

#include <mutex>

#include <towline/storage/layout/planner.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/backend/backend.hpp>
#include <towline/transport/initiator/urgency.hpp>
#include <towline/transport/prepared.hpp>

namespace towline {

struct ReorderPlan;

/// A spec says what a transfer is to move, and caches the batch that was last planned for it. Peer
/// creates one for each transfer, and all the runs of a prepared transfer share one. Operation has
/// it plan on the user's thread or on a worker. Any thread may use it.
class TransferSpec {
 public:
  TransferSpec(Direction direction, std::string grant, TensorSet local, PrepareOptions options);

  /// A function that makes a plan without matching tensors by name, or throws.
  using Planning = std::function<Plan(const Lease&)>;
  /// Creates a spec for a caller that makes its own plan, and that waits for its own streams.
  TransferSpec(Direction direction, std::string grant, Memory local, Planning planning, bool urgent,
               bool checksum = false, bool once = false);

  bool waits_for_streams() const { return !planning_; }
  Direction direction() const { return direction_; }
  const std::string& grant() const { return grant_; }
  const Memory& memory() const { return local_.memory(); }
  bool wants_checksum() const { return checksum_; }
  bool is_urgent(uint64_t bytes) const { return urgent_.value_or(is_urgent_by_default(bytes)); }

  struct PlannedBatch {
    std::shared_ptr<const Batch> batch;
    /// The reorder plan, which is null unless the batch transposes between host memories. The link
    /// has then prepared that plan's batches, and not the whole batch.
    std::shared_ptr<const ReorderPlan> reorder;
  };

  /// Plans the batch and registers its memory, unless that has been done for the same grant id.
  /// Throws for a mismatch.
  PlannedBatch batch_for(const Lease& lease, Connection& connection);

 private:
  Plan plan(const Lease& lease) const;
  /// Returns null if the batch is to move as it is.
  std::shared_ptr<const ReorderPlan> try_to_reorder(const Batch& batch, const Lease& lease,
                                                    Connection& connection);

  const Direction direction_;
  const std::string grant_;
  const TensorSet local_;
  const std::optional<bool> urgent_;
  const bool checksum_;
  const bool once_ = false;
  RowSelection rows_;
  const Planning planning_;

  std::mutex mutex_;
  PlannedBatch last_;
  /// True if there was no memory to reorder the cached batch, so that its next run tries again.
  bool lacks_buffer_ = false;
};

}  // namespace towline
