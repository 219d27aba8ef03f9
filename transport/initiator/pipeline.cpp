#include <algorithm>
#include <utility>

#include <towline/common/debug.hpp>
#include <towline/storage/layout/pinned_mapping.hpp>
#include <towline/storage/memory/pinned_ring.hpp>
#include <towline/transport/control/shared_buffers.hpp>
#include <towline/transport/initiator/pipeline.hpp>

namespace towline {
namespace {

// A transfer of a few megabytes is still cut in four, so that its steps overlap too.
constexpr uint64_t kLeastChunk = 256 * kKiB;
constexpr uint64_t kLeastChunks = 4;
// A mapped transfer needs no ring, but still takes slots in turn, so that little is ever queued
// ahead of an urgent read or a cancel. Between GPUs it moves about this many times as much in the
// same time.
constexpr uint64_t kMappedPerSlotByte = FetchWriteRequest::kMaxBytes / kChunkBytes;

}  // namespace

void Pipeline::start() {
  if (!post([self = shared_from_this()] { self->begin(); }))
    throw CancelledError("the agent was closed");
}

void Pipeline::on_leg_moved(const LegPtr& leg, const Status& status) {
  post([leg, status] { leg->owner->advance(leg, status); });
}

void Pipeline::begin() {
  path_ = batch_->device_path.value_or(DevicePath{});
  const Status ready = attempt([&] {
    connection_->closure().check();
    if (path_.staged_here) {
      ring_ =
          connection_->staging().local_ring(batch_->direction, *batch_->local.devices().front());
    }
    loop_running_ = loop_.keep_running();
    if (path_.is_staged() || path_.is_mapped()) {
      cursor_ = Plan::Cursor(batch_->plan);
      unassigned_bytes_ = batch_->plan.nbytes();
      connection_->staging().enqueue(shared_from_this());
    } else {
      start_leg({});
    }
  });
  if (!ready.ok()) fail(ready);
}

uint64_t Pipeline::wanted_slot() const {
  if (!failure_.ok() || unassigned_bytes_ == 0) return 0;
  if (path_.is_mapped()) return std::min(unassigned_bytes_ / kMappedPerSlotByte + 1, kChunkBytes);
  const uint64_t share = align_up(batch_->plan.nbytes() / kLeastChunks, kLeastChunk);
  return std::min(unassigned_bytes_, std::clamp(share, kLeastChunk, kChunkBytes));
}

void Pipeline::start_leg(Region slot) {
  const auto leg = std::make_shared<PipelineLeg>(shared_from_this(), slot);
  if (path_.is_mapped()) {
    leg->steps = {reads_ ? PipelineStep::kCopyMapped : PipelineStep::kBeFetched};
    if (reads_) leg->steps.push_back(PipelineStep::kConfirmLease);
    const uint64_t most = slot.size * kMappedPerSlotByte;
    Plan& part = leg->mapped;
    while (!cursor_.done() && part.nbytes() < most && part.runs().size() < Chunk::kMaxRuns) {
      part.add(cursor_.take(most - part.nbytes()));
    }
    unassigned_bytes_ -= part.nbytes();
  } else if (path_.is_staged()) {
    if (reads_ ? path_.staged_there : path_.staged_here)
      leg->steps.push_front(PipelineStep::kGather);
    if (reads_ ? path_.staged_here : path_.staged_there)
      leg->steps.push_back(PipelineStep::kScatter);
    unassigned_bytes_ -= leg->chunk.emplace(cursor_, slot).bytes.size;
  }
  legs_.insert(leg);
  advance(leg, {});
}

void Pipeline::advance(const LegPtr& leg, const Status& last_step) {
  leg->touches_local = leg->on_link = false;
  if (!last_step.ok() && failure_.ok()) {
    fail(last_step, leg->is_unmapped ? "the peer cannot map this side's memory"
                    : leg->found_no_nic() && path_.needs_nic ? "the NICs are down"
                                                             : nullptr);
  }
  if (failure_.ok() && !leg->steps.empty()) {
    const PipelineStep step = leg->steps.front();
    leg->steps.pop_front();
    if (const Status begun = attempt([&] { run_step(leg, step); }); !begun.ok())
      on_leg_moved(leg, begun);
    return;
  }
  legs_.erase(leg);
  settle();
  if (leg->slot.size > 0) connection_->staging().release(leg->slot);
}

void Pipeline::run_step(const LegPtr& leg, PipelineStep step) {
  static constexpr std::array kNames{"gathering into the ring",  "crossing the link",
                                     "scattering from the ring", "copying from the mapping",
                                     "confirming the lease",     "being fetched by the target"};
  TOWLINE_TRACE(trace_id, "slot ", leg->slot.start, ": ", kNames.at(static_cast<size_t>(step)));
  // NOLINTBEGIN(bugprone-unchecked-optional-access): a leg has what its steps need.
  switch (step) {
    case PipelineStep::kGather:
      return reads_ ? copy_at_target(leg, leg->chunk->gather)
                    : copy_locally(leg, leg->chunk->gather, batch_->local, ring_->local);
    case PipelineStep::kLink:
      return cross_link(leg);
    case PipelineStep::kScatter:
      return reads_ ? copy_locally(leg, leg->chunk->scatter, ring_->local, batch_->local)
                    : copy_at_target(leg, leg->chunk->scatter);
    case PipelineStep::kCopyMapped:
      return copy_mapped(leg);
    case PipelineStep::kBeFetched:
      return have_fetched(leg);
    case PipelineStep::kConfirmLease:
      return copy_at_target(leg, {});
  }
  // NOLINTEND(bugprone-unchecked-optional-access)
}

void Pipeline::copy_locally(const LegPtr& leg, const Plan& plan, const Memory& source,
                            const Memory& destination) {
  leg->touches_local = true;
  loop_.copy(plan, source, destination, {},
             [leg](const Status& status) { leg->owner->advance(leg, status); });
}

void Pipeline::copy_at_target(const LegPtr& leg, const Plan& plan) {
  connection_->request(StageRequest{grant_, batch_->direction, plan.runs()},
                       [leg](const Status& status, const std::string& /*body*/) {
                         leg->owner->on_leg_moved(leg, status);
                       });
}

void Pipeline::copy_mapped(const LegPtr& leg) {
  const std::optional<Reachability>& said = lease_->reachability;
  // NOLINTBEGIN(bugprone-unchecked-optional-access): planning has pinned what the batch reads.
  const Memory source = said && said->buffers ? said->buffers->map(*path_.mapped_on)
                                              : lease_->pinned->find(leg->mapped).value();
  // NOLINTEND(bugprone-unchecked-optional-access)
  copy_locally(leg, leg->mapped, source, batch_->local);
}

void Pipeline::have_fetched(const LegPtr& leg) {
  leg->touches_local = true;
  connection_->request(FetchWriteRequest{grant_, *path_.fetched_from, leg->mapped.runs()},
                       [leg](const Status& status, const std::string& obstacle) {
                         if (obstacle.empty()) return leg->owner->on_leg_moved(leg, status);
                         TOWLINE_TRACE(leg->trace_id, printable(obstacle));
                         leg->is_unmapped = true;
                         leg->owner->on_leg_moved(leg, {Code::kResource, "no mapping"});
                       });
}

void Pipeline::cross_link(const LegPtr& leg) {
  if (const std::optional<Chunk>& chunk = leg->chunk) {
    const auto lease = path_.staged_there ? connection_->staging().remote_ring() : lease_;
    if (!lease) connection_->closure().check();
    const Batch& local = path_.staged_here ? *ring_ : *batch_;
    Plan plan;
    if (path_.staged_here && path_.staged_there) {
      plan.add({chunk->bytes.start, chunk->bytes.start, chunk->bytes.size});
    } else {
      const bool from_a_ring = path_.staged_there == reads_;
      plan = from_a_ring ? chunk->scatter : chunk->gather;
    }
    const auto batch = std::make_shared<Batch>(local.direction, lease->grant, local.local,
                                               std::move(plan), local.hold, path_);
    connection_->route().link().steer(*batch, *lease);
    leg->load(batch, lease);
  } else {
    leg->load(batch_, lease_);
  }
  leg->touches_local = !path_.staged_here;
  leg->on_link = true;
  connection_->route().submit(leg, urgent_);
}

void Pipeline::stop(const Status& why) {
  post([self = shared_from_this(), why] { self->fail(why); });
}

void Pipeline::fail(const Status& why, const char* detour) {
  if (!on_moved_ || !(failure_.ok() || detour_ != nullptr)) return;
  failure_ = why;
  detour_ = detour;
  // An abandoned write could land in the target's ring after its slot had gone to another leg.
  const bool must_land = !reads_ && path_.staged_there;
  if (!reads_ && !path_.staged_there) hold_back_later_writes();
  for (const LegPtr& leg : legs_) {
    if (!leg->on_link) continue;
    must_land ? connection_->route().drain(leg, why) : connection_->route().stop(leg, why);
  }
  settle();
  connection_->staging().assign_slots();
}

// A failed write from this side's ring ends without waiting for the legs that are on the link, so
// later writes to the grant must wait for those legs.
void Pipeline::hold_back_later_writes() {
  if (std::ranges::none_of(legs_, &PipelineLeg::on_link)) return;
  if (attempt([&] { stray_ = lease_->stray_writes.add(); }).ok()) return;
  // With no memory to count those legs, the write waits for them.
  for (const LegPtr& leg : legs_) leg->touches_local |= leg->on_link;
}

void Pipeline::settle() {
  if (legs_.empty()) stray_ = nullptr;
  if (failure_.ok() && (unassigned_bytes_ > 0 || !legs_.empty())) return;
  if (detour_ != nullptr) {
    if (legs_.empty()) retry_staged();
    return;
  }
  if (legs_.empty()) {
    lease_ = nullptr;
    ring_ = nullptr;
    loop_running_ = nullptr;
  }
  if (!on_moved_ || std::ranges::any_of(legs_, &PipelineLeg::touches_local)) return;
  const Status outcome = failure_.ok() ? attempt([&] { record_success(); }) : failure_;
  batch_ = nullptr;
  std::exchange(on_moved_, nullptr)(outcome);
}

// The route has fallen back to `tcp`, which can carry only staged bytes, or the target cannot map a
// write's source. The whole batch is sent again.
void Pipeline::retry_staged() {
  TOWLINE_TRACE(trace_id, detour_, ", so starting again through the rings");
  unassigned_bytes_ = 0;
  const auto resume = [self = shared_from_this()](const Status& chosen,
                                                  std::shared_ptr<Batch> staged) {
    if (!self->on_moved_) return;
    self->failure_ = chosen;
    self->detour_ = nullptr;
    self->batch_ = std::move(staged);
    chosen.ok() ? self->begin() : self->settle();
  };
  const Status asked = attempt([&] {
    const bool posted = connection_->runtime().workers().post(
        [self = shared_from_this(), resume, staged = std::make_shared<Batch>(*batch_),
         lease = lease_, detour = detour_] {
          const Status chosen =
              attempt([&] { self->connection_->device_paths().choose(*staged, *lease, detour); });
          self->post([=] { resume(chosen, staged); });
        });
    if (!posted) throw CancelledError("the agent was closed");
  });
  if (!asked.ok()) resume(asked, nullptr);
}

void Pipeline::record_success() const {
  if (reads_ && path_.needs_nic && !path_.staged_here) {
    for (Device* device : batch_->local.devices()) device->flush_nic_writes();
  }
  Counters& counters = connection_->runtime().counters();
  (path_.is_staged() ? counters.bytes_staged
   : path_.needs_nic ? counters.bytes_gpudirect
                     : counters.bytes_ipc) += batch_->plan.nbytes();
}

}  // namespace towline
