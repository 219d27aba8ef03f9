#pragma once

#include <mutex>

#include <towline/storage/layout/planner.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/backend/backend.hpp>
#include <towline/transport/initiator/urgency.hpp>
#include <towline/transport/prepared.hpp>

namespace towline {

struct ReorderPlan;

/// What a transfer is to move, and the batch last planned for that. A prepared transfer's runs
/// share one. Any thread may use it.
class TransferSpec {
 public:
  TransferSpec(Direction direction, std::string grant, TensorSet local, PrepareOptions options);

  /// Makes a plan without matching names, or throws.
  using Planning = std::function<Plan(const Lease&)>;
  /// For a caller that has planned, and that waits for its own streams.
  TransferSpec(Direction direction, std::string grant, Memory local, Planning planning, bool urgent,
               bool checksum = false, bool once = false);

  bool waits_for_streams() const { return !planning_; }
  Direction direction() const { return direction_; }
  const std::string& grant() const { return grant_; }
  const Memory& memory() const { return local_.memory(); }
  bool wants_checksum() const { return checksum_; }
  bool is_urgent(uint64_t bytes) const { return urgent_.value_or(is_urgent_by_default(bytes)); }

  struct Planned {
    std::shared_ptr<const Batch> batch;
    /// Null unless the batch transposes between host memories. The link has then prepared this
    /// plan's batches, and not the whole.
    std::shared_ptr<const ReorderPlan> reorder;
  };

  /// Plans and registers, unless that has been done for the same exposed. Throws for a mismatch.
  Planned batch_for(const Lease& lease, Connection& connection);

 private:
  Plan plan(const Lease& lease) const;
  /// Null if the batch is to move as it is.
  std::shared_ptr<const ReorderPlan> try_to_reorder(const Batch& batch, Connection& connection);

  const Direction direction_;
  const std::string grant_;
  const TensorSet local_;
  const std::optional<bool> urgent_;
  const bool checksum_;
  const bool once_ = false;
  Rows rows_;
  const Planning planning_;

  std::mutex mutex_;
  Planned last_;
  /// True when there was no memory to reorder that batch, so that its next run tries again.
  bool lacks_buffer_ = false;
};

}  // namespace towline
