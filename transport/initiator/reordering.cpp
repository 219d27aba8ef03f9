#include <algorithm>
#include <utility>

#include <towline/common/debug.hpp>
#include <towline/storage/layout/transpose.hpp>
#include <towline/transport/initiator/reordering.hpp>

namespace towline {
namespace {

/// The link moves fewer pieces than this in less time than it takes to set up a leg.
constexpr uint64_t kLeastReorderedPieces = 64;
/// Up to this size, reordering takes about as long as handing it to a worker would.
constexpr uint64_t kMostReorderedInline = 256 * kKiB;
constexpr uint64_t kTileAlignment = 64;

Plan::Side side_of_grant(const Batch& batch) {
  return batch.reads() ? Plan::Side::kSource : Plan::Side::kDestination;
}

uint64_t room_for(const StridedCopy& tile) { return align_up(tile.nbytes(), kTileAlignment); }

}  // namespace

std::shared_ptr<const ReorderPlan> ReorderPlan::make(const Batch& batch, const Lease& lease,
                                                     Connection& connection, bool urgent) {
  const Plan::Side side = side_of_grant(batch);
  auto [copies, rest] = find_strided_copies(batch.plan, [side](const StridedCopy& copy) {
    return copy.is_fine_grained() && copy.contiguous_bytes(side) > copy.size;
  });
  uint64_t pieces = 0;
  for (const StridedCopy& copy : copies) pieces += copy.pieces();
  if (pieces < kLeastReorderedPieces) return nullptr;

  const auto plan = std::make_shared<ReorderPlan>();
  Link& link = connection.route().link();
  plan->buffer =
      connection.reorder_buffer(urgent).prepared(batch.direction, link, ReorderBuffer::allocate);
  for (const StridedCopy& copy : copies) {
    // Parts of a copy can join into one long piece, which needs no reordering.
    copy.is_fine_grained() ? copy.add_tiles(side, ReorderBuffer::kSlotBytes, plan->tiles)
                           : copy.add_to(rest);
  }
  if (rest.nbytes() > 0) {
    const auto direct =
        std::make_shared<Batch>(batch.direction, batch.grant, batch.local, std::move(rest));
    direct->once = batch.once;
    link.prepare(*direct);
    link.steer(*direct, lease);
    plan->direct = direct;
  }
  return plan;
}

void Reordering::start(std::shared_ptr<const ReorderPlan>&& plan) {
  plan_ = std::move(plan);
  unstarted_ = plan_->tiles;
  LegPtr direct;
  const Status begun = attempt([&] {
    buffer_.enqueue(shared_from_this());
    if (plan_->direct) direct = std::make_shared<ReorderLeg>(shared_from_this(), Region());
    if (direct) direct->load(plan_->direct, lease_);
  });
  // The direct leg takes the place of this call in `under_way_`.
  direct ? send(direct) : end_part({}, begun);
}

bool Reordering::start_leg(Region slot) {
  std::unique_lock lock(mutex_);
  size_t count = 0;
  for (uint64_t used = 0; count < unstarted_.size(); ++count) {
    used += room_for(unstarted_[count]);
    if (used > slot.size) break;
  }
  const std::span tiles = unstarted_.first(count);
  unstarted_ = unstarted_.subspan(count);
  const bool wants_more = !unstarted_.empty();
  ++under_way_;
  lock.unlock();

  LegPtr leg;
  const Status made = attempt([&] {
    if (!tiles.empty()) leg = make_leg(tiles, slot);
  });
  if (!leg) {
    end_part(slot, made);
  } else {
    batch_->reads() ? send(leg) : reorder(leg);
  }
  return wants_more;
}

Reordering::LegPtr Reordering::make_leg(std::span<const StridedCopy> tiles, Region slot) {
  const auto batch = std::make_shared<Batch>(*plan_->buffer);
  batch->grant = batch_->grant;
  batch->once = batch_->once;
  auto leg = std::make_shared<ReorderLeg>(shared_from_this(), slot);
  leg->load(batch, lease_);
  leg->copies.reserve(tiles.size());
  for (const StridedCopy& tile : tiles) {
    const auto [in, out] = tile.through_buffer(side_of_grant(*batch), slot.start + leg->bytes);
    (batch->reads() ? in : out).add_to(batch->plan);
    leg->copies.push_back(batch->reads() ? out : in);
    leg->bytes += room_for(tile);
  }
  connection_->route().link().steer(*batch, *lease_);
  return leg;
}

void Reordering::reorder(const LegPtr& leg) {
  const auto work = [leg] {
    Reordering& self = *leg->owner;
    TOWLINE_TRACE(self.trace_id, "slot ", leg->slot.start, ": reordering ",
                  format_bytes(leg->bytes));
    const bool reads = self.batch_->reads();
    const Memory& local = self.batch_->local;
    const Memory& buffer = self.plan_->buffer->local;
    const Status copied = attempt([&] {
      for (const StridedCopy& copy : leg->copies) {
        copy_strided(copy, reads ? buffer : local, reads ? local : buffer);
      }
    });
    copied.ok() && !reads ? self.send(leg) : self.end_leg(*leg, copied);
  };
  // A link that registers no memory has threads that copy, and the thread that has just received a
  // tile still has it in its cache.
  const bool is_in_cache = batch_->reads() && !connection_->route().link().registers_memory();
  if (is_in_cache || leg->bytes <= kMostReorderedInline) {
    work();
    return;
  }
  const Status posted = attempt([&] {
    if (!connection_->runtime().workers().post(work)) throw CancelledError("the agent was closed");
  });
  if (!posted.ok()) end_leg(*leg, posted);
}

void Reordering::send(const LegPtr& leg) {
  const Status queued = attempt([&] { connection_->route().submit(leg, urgent_); });
  // A leg can only be stopped once it has been submitted, so it is not listed until now.
  std::unique_lock lock(mutex_);
  if (leg->has_moved) return;
  on_link_.push_back(leg);
  const Status failure = failure_.ok() ? queued : failure_;
  lock.unlock();
  if (!failure.ok()) connection_->route().stop(leg, failure);
}

void Reordering::on_leg_moved(const LegPtr& leg, const Status& status) {
  {
    const std::scoped_lock lock(mutex_);
    leg->has_moved = true;
    on_link_.erase(std::remove(on_link_.begin(), on_link_.end(), leg), on_link_.end());
  }
  const bool has_arrived = status.ok() && batch_->reads() && !leg->copies.empty();
  has_arrived ? reorder(leg) : end_part(leg->slot, status);
}

void Reordering::end_leg(ReorderLeg& leg, const Status& status) {
  leg.unload();
  end_part(leg.slot, status);
}

void Reordering::end_part(Region slot, const Status& status) {
  if (!status.ok()) stop(status);
  std::unique_lock lock(mutex_);
  --under_way_;
  settle(std::move(lock));
  if (slot.size > 0) buffer_.release(slot);
}

void Reordering::stop(const Status& why) {
  std::unique_lock lock(mutex_);
  if (!failure_.ok()) return;
  failure_ = why;
  unstarted_ = {};
  const auto legs = on_link_;
  settle(std::move(lock));
  for (const LegPtr& leg : legs) connection_->route().stop(leg, why);
}

void Reordering::settle(std::unique_lock<std::mutex> lock) {
  if (under_way_ > 0 || !unstarted_.empty() || !on_moved_) return;
  const OnMoved on_moved = std::exchange(on_moved_, nullptr);
  const Status outcome = failure_;
  lock.unlock();
  batch_ = nullptr;
  plan_ = nullptr;
  lease_ = nullptr;
  on_moved(outcome);
}

}  // namespace towline
