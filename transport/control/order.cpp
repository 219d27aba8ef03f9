#include <towline/transport/control/connection.hpp>

namespace towline {

Order::Order(Direction direction, std::string grant, TensorSet local, PrepareOptions options)
    : direction_(direction),
      grant_(std::move(grant)),
      local_(std::move(local)),
      urgent_(options.urgent),
      checksum_(options.checksum),
      rows_{std::move(options.remote_rows), std::move(options.local_rows), options.dim} {
  if (direction_ == Direction::kWrite) std::swap(rows_.source, rows_.destination);
}

Order::Order(Direction direction, std::string grant, Memory local, Planning planning, bool urgent,
             bool checksum, bool once)
    : direction_(direction),
      grant_(std::move(grant)),
      local_(TensorSet().shared_layout(), std::move(local)),
      urgent_(urgent),
      checksum_(checksum),
      once_(once),
      planning_(std::move(planning)) {}

Plan Order::plan(const Lease& lease) const {
  const bool reads = direction_ == Direction::kRead;
  if (!reads && !lease.writable) {
    throw AccessError("the grant is read-only (expose it as writable)");
  }
  if (planning_) return planning_(lease);
  const Wanted wanted = reads ? Wanted::kDestination : Wanted::kSource;
  const auto make = [&] {
    return reads ? plan_copy(lease.layout, local_.layout(), wanted, rows_)
                 : plan_copy(local_.layout(), lease.layout, wanted, rows_);
  };
  if (rows_.source || rows_.destination) return make();
  return lease.recent_plan.get(local_.shared_layout(), wanted, make);
}

std::shared_ptr<const Batch> Order::batch_for(const Lease& lease, Connection& connection) {
  const std::scoped_lock lock(mutex_);
  if (batch_ && batch_->grant == lease.grant) return batch_;
  const auto batch = make_recycled<Batch>(direction_, lease.grant, local_.memory(), plan(lease));
  batch->once = once_;
  if (batch->plan.nbytes() == 0) return batch_ = batch;
  if (batch->local.on_device() || lease.on_device) {
    connection.passages().choose(*batch, lease);
  } else {
    connection.route().link().prepare(*batch);
  }
  return batch_ = batch;
}

}  // namespace towline
