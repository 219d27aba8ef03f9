#include <algorithm>
#include <utility>

#include <towline/storage/layout/chunk.hpp>
#include <towline/storage/memory/pinned_ring.hpp>
#include <towline/transport/control/shared_buffers.hpp>
#include <towline/transport/control/stage_request.hpp>
#include <towline/transport/initiator/connection.hpp>
#include <towline/transport/initiator/pipeline.hpp>

namespace towline {
namespace {

// A transfer of a few megabytes is still cut in four, so that its steps overlap too.
constexpr uint64_t kLeastChunk = 256 * kKiB;
constexpr uint64_t kLeastChunks = 4;
// A mapped read needs no ring, but takes slots as turns, so that little is ever queued ahead of an
// urgent one or a cancel. Between GPUs it moves about this many times as much in the same time.
constexpr uint64_t kMappedPerSlotByte = 16;

}  // namespace

class Pipeline::Leg final : public Job, public std::enable_shared_from_this<Leg> {
 public:
  Leg(std::shared_ptr<Pipeline> pipeline, std::deque<Step> all)
      : steps(std::move(all)), pipeline_(std::move(pipeline)) {}

  void load(std::shared_ptr<const Batch> batch, std::shared_ptr<const Lease> lease) {
    batch_ = std::move(batch);
    lease_ = std::move(lease);
  }

  /// From any thread.
  void end_step(const Status& status) {
    pipeline_->post(
        [self = shared_from_this(), status] { self->pipeline_->advance(self, status); });
  }

  /// Those still to be started.
  std::deque<Step> steps;
  /// What a staged leg moves, and what a mapped one does. Any other is the whole batch.
  std::optional<Chunk> chunk;
  Plan mapped;
  Region slot;
  // What the step under way does.
  bool touches_local = false;
  bool on_link = false;

 private:
  void moved(const Status& status) override {
    load(nullptr, nullptr);
    end_step(status);
  }

  const std::shared_ptr<Pipeline> pipeline_;
};

std::shared_ptr<Pipeline> Pipeline::start(std::shared_ptr<Connection> connection,
                                          std::shared_ptr<const Batch> batch,
                                          std::shared_ptr<const Lease> lease, bool urgent,
                                          OnMoved on_moved) {
  auto made = std::make_shared<Pipeline>(std::move(connection), std::move(batch), std::move(lease),
                                         urgent, std::move(on_moved));
  if (!made->post([made] { made->begin(); })) throw CancelledError("the agent was closed");
  return made;
}

Pipeline::Pipeline(std::shared_ptr<Connection> connection, std::shared_ptr<const Batch> batch,
                   std::shared_ptr<const Lease> lease, bool urgent, OnMoved on_moved)
    : connection_(std::move(connection)),
      loop_(connection_->runtime().devices()),
      urgent_(urgent),
      reads_(batch->reads()),
      grant_(batch->grant),
      batch_(std::move(batch)),
      on_moved_(std::move(on_moved)),
      lease_(std::move(lease)) {}

void Pipeline::begin() {
  passage_ = batch_->passage.value_or(DevicePath{});
  const Status ready = attempt([&] {
    connection_->closure().check();
    if (passage_.staged_here) {
      ring_ = connection_->staging().ring_here(batch_->direction, *batch_->local.devices().front());
    }
    loop_running_ = loop_.keep_running();
    if (passage_.is_staged() || passage_.mapped_on != nullptr) {
      cursor_ = Plan::Cursor(batch_->plan);
      uncut_ = batch_->plan.nbytes();
      connection_->staging().enlist(shared_from_this());
      return;
    }
    const auto whole = std::make_shared<Leg>(shared_from_this(), std::deque{Step::kLink});
    legs_.insert(whole);
    advance(whole, {});
  });
  if (!ready.ok()) fail(ready);
}

uint64_t Pipeline::wanted_slot() const {
  if (!failure_.ok() || uncut_ == 0) return 0;
  if (passage_.mapped_on != nullptr) return std::min(uncut_ / kMappedPerSlotByte + 1, kChunkBytes);
  const uint64_t share = align_up(batch_->plan.nbytes() / kLeastChunks, kLeastChunk);
  return std::min(uncut_, std::clamp(share, kLeastChunk, kChunkBytes));
}

void Pipeline::fill(Region slot) {
  const auto leg = std::make_shared<Leg>(shared_from_this(), std::deque{Step::kLink});
  leg->slot = slot;
  if (passage_.mapped_on != nullptr) {
    leg->steps = {Step::kCopyMapped, Step::kVouch};
    const uint64_t most = slot.size * kMappedPerSlotByte;
    Plan& part = leg->mapped;
    while (!cursor_.done() && part.nbytes() < most) part.add(cursor_.take(most - part.nbytes()));
    uncut_ -= part.nbytes();
  } else {
    if (reads_ ? passage_.staged_there : passage_.staged_here) leg->steps.push_front(Step::kGather);
    if (reads_ ? passage_.staged_here : passage_.staged_there) leg->steps.push_back(Step::kScatter);
    uncut_ -= leg->chunk.emplace(cursor_, slot).bytes.size;
  }
  legs_.insert(leg);
  advance(leg, {});
}

void Pipeline::advance(const LegPtr& leg, const Status& last_step) {
  leg->touches_local = leg->on_link = false;
  if (!last_step.ok() && failure_.ok()) fail(last_step, leg->found_no_nic());
  if (failure_.ok() && !leg->steps.empty()) {
    const Step step = leg->steps.front();
    leg->steps.pop_front();
    if (const Status begun = attempt([&] { take(leg, step); }); !begun.ok()) leg->end_step(begun);
    return;
  }
  legs_.erase(leg);
  settle();
  if (leg->slot.size > 0) connection_->staging().give_back(leg->slot);
}

void Pipeline::take(const LegPtr& leg, Step step) {
  // NOLINTBEGIN(bugprone-unchecked-optional-access): a leg has what its steps need.
  switch (step) {
    case Step::kGather:
      return reads_ ? copy_there(leg, leg->chunk->gather)
                    : copy_here(leg, leg->chunk->gather, batch_->local, ring_->local);
    case Step::kLink:
      return cross_link(leg);
    case Step::kScatter:
      return reads_ ? copy_here(leg, leg->chunk->scatter, ring_->local, batch_->local)
                    : copy_there(leg, leg->chunk->scatter);
    case Step::kCopyMapped:
      return copy_here(leg, leg->mapped, lease_->reachability->buffers->map(*passage_.mapped_on),
                       batch_->local);
    case Step::kVouch:
      return copy_there(leg, {});
  }
  // NOLINTEND(bugprone-unchecked-optional-access)
}

void Pipeline::copy_here(const LegPtr& leg, const Plan& plan, const Memory& source,
                         const Memory& destination) {
  leg->touches_local = true;
  loop_.copy(plan, source, destination, {}, [self = shared_from_this(), leg](const Status& status) {
    self->advance(leg, status);
  });
}

void Pipeline::copy_there(const LegPtr& leg, Plan plan) {
  connection_->request(
      MessageKind::kStage, StageRequest{grant_, batch_->direction, std::move(plan)}.serialize(),
      [leg](const Status& status, const std::string& /*body*/) { leg->end_step(status); });
}

void Pipeline::cross_link(const LegPtr& leg) {
  if (const std::optional<Chunk>& chunk = leg->chunk) {
    const auto lease = passage_.staged_there ? connection_->staging().ring_there() : lease_;
    if (!lease) connection_->closure().check();
    const Batch& local = passage_.staged_here ? *ring_ : *batch_;
    Plan plan;
    if (passage_.staged_here && passage_.staged_there) {
      plan.add({chunk->bytes.start, chunk->bytes.start, chunk->bytes.size});
    } else {
      const bool from_a_ring = passage_.staged_there == reads_;
      plan = from_a_ring ? chunk->scatter : chunk->gather;
    }
    leg->load(std::make_shared<Batch>(local.direction, lease->grant, local.local, std::move(plan),
                                      local.hold, local.near, passage_),
              lease);
  } else {
    leg->load(batch_, lease_);
  }
  leg->touches_local = !passage_.staged_here;
  leg->on_link = true;
  connection_->route().submit(leg, urgent_);
}

void Pipeline::stop(const Status& why) {
  post([self = shared_from_this(), why] { self->fail(why); });
}

void Pipeline::fail(const Status& why, bool for_want_of_nic) {
  if (!on_moved_ || !(failure_.ok() || wants_nic_)) return;
  failure_ = why;
  wants_nic_ = for_want_of_nic;
  // An abandoned write could land in the peer's ring after its slot had gone to another leg.
  const bool must_land = !reads_ && passage_.staged_there;
  if (!reads_ && !passage_.staged_there) hold_back_later_writes();
  for (const LegPtr& leg : legs_) {
    if (!leg->on_link) continue;
    must_land ? connection_->route().drain(leg, why) : connection_->route().stop(leg, why);
  }
  settle();
  connection_->staging().feed();
}

// A write from this side's ring ends without waiting for the legs that are on the link.
void Pipeline::hold_back_later_writes() {
  if (std::ranges::none_of(legs_, &Leg::on_link)) return;
  if (attempt([&] { stray_ = lease_->stray_writes.add(); }).ok()) return;
  // With no memory to count those legs, the write waits for them.
  for (const LegPtr& leg : legs_) leg->touches_local |= leg->on_link;
}

void Pipeline::settle() {
  if (legs_.empty()) stray_ = nullptr;
  if (failure_.ok() && (uncut_ > 0 || !legs_.empty())) return;
  if (wants_nic_ && passage_.needs_nic) {
    if (legs_.empty()) retry_without_nic();
    return;
  }
  if (legs_.empty()) {
    lease_ = nullptr;
    ring_ = nullptr;
    loop_running_ = nullptr;
  }
  if (!on_moved_ || std::ranges::any_of(legs_, &Leg::touches_local)) return;
  const Status outcome = failure_.ok() ? attempt([&] { conclude(); }) : failure_;
  batch_ = nullptr;
  std::exchange(on_moved_, nullptr)(outcome);
}

// The route has moved to its spare, which can carry only what is staged. All of it is sent again.
void Pipeline::retry_without_nic() {
  uncut_ = 0;
  const auto resume = [self = shared_from_this()](const Status& chosen,
                                                  std::shared_ptr<Batch> staged) {
    if (!self->on_moved_) return;
    self->failure_ = chosen;
    self->wants_nic_ = false;
    self->batch_ = std::move(staged);
    chosen.ok() ? self->begin() : self->settle();
  };
  const Status asked = attempt([&] {
    const bool posted = connection_->runtime().workers().post(
        [self = shared_from_this(), resume, staged = std::make_shared<Batch>(*batch_),
         lease = lease_] {
          const Status chosen =
              attempt([&] { self->connection_->passages().choose(*staged, *lease, false); });
          self->post([=] { resume(chosen, staged); });
        });
    if (!posted) throw CancelledError("the agent was closed");
  });
  if (!asked.ok()) resume(asked, nullptr);
}

void Pipeline::conclude() const {
  if (reads_ && passage_.needs_nic && !passage_.staged_here) {
    for (Device* device : batch_->local.devices()) device->flush_nic_writes();
  }
  Counters& counters = connection_->runtime().counters();
  (passage_.is_staged() ? counters.bytes_staged
   : passage_.needs_nic ? counters.bytes_gpudirect
                        : counters.bytes_ipc) += batch_->plan.nbytes();
}

}  // namespace towline
