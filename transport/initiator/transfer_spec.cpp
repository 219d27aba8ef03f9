#include <atomic>

#include <towline/common/log.hpp>
#include <towline/transport/initiator/connection.hpp>
#include <towline/transport/initiator/reordering.hpp>

namespace towline {

TransferSpec::TransferSpec(Direction direction, std::string grant, TensorSet local,
                           PrepareOptions options)
    : direction_(direction),
      grant_(std::move(grant)),
      local_(std::move(local)),
      urgent_(options.urgent),
      checksum_(options.checksum),
      rows_{std::move(options.remote_rows), std::move(options.local_rows), options.dim} {
  if (direction_ == Direction::kWrite) std::swap(rows_.source, rows_.destination);
}

TransferSpec::TransferSpec(Direction direction, std::string grant, Memory local, Planning planning,
                           bool urgent, bool checksum, bool once)
    : direction_(direction),
      grant_(std::move(grant)),
      local_(TensorSet().shared_layout(), std::move(local)),
      urgent_(urgent),
      checksum_(checksum),
      once_(once),
      planning_(std::move(planning)) {}

Plan TransferSpec::plan(const Lease& lease) const {
  const bool reads = direction_ == Direction::kRead;
  if (!reads && !lease.writable) {
    throw AccessError("the grant is read-only (expose it as writable)");
  }
  if (planning_) return planning_(lease);
  const TensorsOf wanted = reads ? TensorsOf::kDestination : TensorsOf::kSource;
  return lease.plans.copy(lease.layout, local_.shared_layout(), wanted, rows_);
}

std::shared_ptr<const ReorderPlan> TransferSpec::try_to_reorder(const Batch& batch,
                                                                const Lease& lease,
                                                                Connection& connection) try {
  auto reorder = ReorderPlan::make(batch, lease, connection, is_urgent(batch.plan.nbytes()));
  lacks_buffer_ = false;
  return reorder;
} catch (const ResourceError& error) {
  lacks_buffer_ = true;
  if (static std::atomic_flag warned; !warned.test_and_set()) {
    warn(text("transposing transfers move an element at a time while this lasts: ", error.what()));
  }
  return nullptr;
}

TransferSpec::PlannedBatch TransferSpec::batch_for(const Lease& lease, Connection& connection) {
  const std::scoped_lock lock(mutex_);
  if (last_.batch && last_.batch->grant == lease.grant) {
    if (lacks_buffer_) last_.reorder = try_to_reorder(*last_.batch, lease, connection);
    return last_;
  }
  last_ = {};
  lacks_buffer_ = false;
  const auto batch = make_recycled<Batch>(direction_, lease.grant, local_.memory(), plan(lease));
  batch->once = once_;
  if (batch->plan.nbytes() == 0) return last_ = {batch, nullptr};
  Link& link = connection.route().link();
  if (batch->local.on_device() || lease.reachability) {
    connection.device_paths().choose(*batch, lease);
    // A device reorders the side that is staged, so the link is given the other side's order.
    const DevicePath path = batch->device_path.value_or(DevicePath{});
    if (path.staged_here != path.staged_there) {
      const bool from_a_ring = path.staged_there == batch->reads();
      batch->plan = in_order_of(from_a_ring ? Plan::Side::kDestination : Plan::Side::kSource,
                                std::move(batch->plan));
    }
    if (!path.is_staged() && !path.is_mapped()) link.steer(*batch, lease);
    return last_ = {batch, nullptr};
  }
  auto reorder = try_to_reorder(*batch, lease, connection);
  if (!reorder) {
    link.prepare(*batch);
    link.steer(*batch, lease);
  }
  return last_ = {batch, std::move(reorder)};
}

}  // namespace towline
