#include <algorithm>
#include <bit>
#include <utility>

#include <towline/common/debug.hpp>
#include <towline/transport/backend/backlog.hpp>

namespace towline {
namespace {

// After this many urgent slices in a row, one bulk slice is taken, so that bulk never starves.
constexpr size_t kMaxUrgentStreak = 16;
// A slice is resent at most this often, because a path can pass its probe and still carry no data,
// as with a wrong MTU.
constexpr int kMaxRetries = 16;
// A slice of the last job in a queue takes at most this fraction of what is left. Large slices then
// shrink towards the end, and the paths finish together.
constexpr uint64_t kSharesLeft = 8;
constexpr uint64_t kTinyBytes = 64 * kKiB;

void trace(const Slice& slice, const char* event, const Status* why = nullptr) {
  TOWLINE_TRACE(slice.job->trace_id, "a slice of ", slice.bytes, " bytes ", event,
                why != nullptr ? ": " + why->message() : "");
}

/// Moves the start of `remainder` past at most `most` bytes, and returns how many.
uint64_t skip_pieces(Slice& remainder, uint64_t most, size_t max_pieces) {
  uint64_t bytes = 0;
  for (size_t pieces = 0; bytes < most && pieces < max_pieces; ++pieces) {
    const uint64_t size = std::min(remainder.start.piece().size, most - bytes);
    remainder.start.advance(size);
    bytes += size;
  }
  return bytes;
}

/// Works like `skip_pieces` in whole stretches, and always moves past the first.
uint64_t skip_stretches(Slice& remainder, uint64_t most, size_t max_pieces) {
  std::span<const Stretch>& rest = remainder.stretches;
  uint64_t bytes = 0;
  size_t pieces = 0;
  do {
    bytes += rest[0].bytes;
    pieces += rest[0].pieces;
    rest = rest.subspan(1);
  } while (!rest.empty() && bytes + rest[0].bytes <= most && pieces + rest[0].pieces <= max_pieces);
  if (!rest.empty()) remainder.start = rest[0].start;
  return bytes;
}

}  // namespace

WakeScope Backlog::add(const std::shared_ptr<Job>& job, bool urgent) {
  const Plan& plan = job->batch().plan;
  std::unique_lock lock(mutex_);
  job->sequence_ = ++jobs_added_;
  job->urgent_ = urgent;
  job->bytes_left_ = plan.nbytes();
  WakeScope scope = WakeScope::kAll;
  if (urgent && ++urgent_jobs_ == 1 && plan.nbytes() <= kSliceBytes) {
    scope = plan.nbytes() <= kTinyBytes ? WakeScope::kTiny : WakeScope::kUrgentPath;
  }
  const Status queued = !closed_.ok() ? closed_ : attempt([&] { enqueue(job); });
  if (!queued.ok()) end_if_done(std::move(lock), *job, queued);
  return scope;
}

void Backlog::enqueue(const std::shared_ptr<Job>& job) {
  const Batch& batch = job->batch();
  Slice part{job, Plan::Cursor(batch.plan), batch.plan.nbytes(), job->urgent_};
  if (batch.stretches.empty()) queue_for(part).push_back(part);
  for (std::span rest = batch.stretches; !rest.empty();
       rest = rest.subspan(part.stretches.size())) {
    size_t count = 0;
    for (part.bytes = 0; count < rest.size() && rest[count].affinity == rest[0].affinity; ++count) {
      part.bytes += rest[count].bytes;
    }
    part.start = rest[0].start;
    part.stretches = rest.first(count);
    queue_for(part).push_back(part);
  }
}

Backlog::Queue& Backlog::queue_for(const Slice& slice) {
  AffinityQueues& queues = queues_[slice.affinity()];
  return slice.urgent ? queues.urgent : queues.bulk;
}

void Backlog::assign(Affinity affinity, const Rails& rails) {
  const std::scoped_lock lock(mutex_);
  queues_[affinity].rails = rails;
}

Rails Backlog::rails_to_wake(const Rails& live, WakeScope scope) {
  Rails woken;
  const std::scoped_lock lock(mutex_);
  for (const auto& [affinity, queues] : queues_) {
    if (queues.urgent.empty() && (queues.bulk.empty() || scope != WakeScope::kAll)) continue;
    const Rails able = queues.rails & live;
    if (scope == WakeScope::kAll || able.none()) {
      woken |= able;
      continue;
    }
    // The rails take turns.
    size_t rail = 0;
    for (size_t passed = jobs_added_ % able.count(); !able[rail] || passed-- > 0;) ++rail;
    woken.set(rail);
  }
  return woken;
}

bool Backlog::has_jobs() {
  const std::scoped_lock lock(mutex_);
  return jobs_ended_ < jobs_added_;
}

Backlog::Queue* Backlog::oldest_queue(Queue AffinityQueues::* kind, const SliceLimits& limits) {
  Queue* oldest = nullptr;
  for (auto& [affinity, queues] : queues_) {
    Queue& queue = queues.*kind;
    // Failed jobs are dropped here, so that failing one does not search the queue.
    while (!queue.empty() && !queue.front().job->failure_.ok()) queue.pop_front();
    if (queue.empty() || (limits.rail && !queues.rails[*limits.rail])) continue;
    if (oldest == nullptr || queue.front().job->sequence_ < oldest->front().job->sequence_)
      oldest = &queue;
  }
  return oldest;
}

Slice Backlog::cut(Queue& queue, const SliceLimits& limits) {
  Slice& remainder = queue.front();
  Slice slice = remainder;
  uint64_t share =
      queue.size() > 1 ? remainder.bytes : std::bit_floor(remainder.bytes / kSharesLeft);
  if (remainder.urgent) share = 0;
  const uint64_t most =
      std::min(remainder.bytes, std::max(kSliceBytes, std::min(share, limits.max_bytes)));
  slice.bytes = remainder.stretches.empty() ? skip_pieces(remainder, most, limits.max_pieces)
                                            : skip_stretches(remainder, most, limits.max_pieces);
  slice.stretches = slice.stretches.first(slice.stretches.size() - remainder.stretches.size());
  ++slice.job->slices_out_;
  remainder.bytes -= slice.bytes;
  if (remainder.bytes == 0) queue.pop_front();
  return slice;
}

std::optional<Slice> Backlog::take(const SliceLimits& limits) {
  std::unique_lock lock(mutex_);
  Queue* urgent = oldest_queue(&AffinityQueues::urgent, limits);
  const bool bulk_is_due = urgent == nullptr || urgent_streak_ >= kMaxUrgentStreak;
  Queue* bulk =
      bulk_is_due && !limits.urgent_only ? oldest_queue(&AffinityQueues::bulk, limits) : nullptr;
  if (bulk == nullptr && (urgent == nullptr || limits.carries_bulk)) return std::nullopt;
  urgent_streak_ = bulk != nullptr ? 0 : urgent_streak_ + 1;
  Slice slice = cut(bulk != nullptr ? *bulk : *urgent, limits);
  lock.unlock();
  trace(slice, "was taken");
  return slice;
}

void Backlog::land(Slice slice) {
  trace(slice, "landed");
  const std::shared_ptr<Job> job = std::move(slice.job);
  std::unique_lock lock(mutex_);
  --job->slices_out_;
  job->bytes_left_ -= slice.bytes;
  end_if_done(std::move(lock), *job);
}

void Backlog::put_back(Slice slice, const Status& why) {
  trace(slice, "was put back", &why);
  const std::shared_ptr<Job> job = slice.job;
  std::unique_lock lock(mutex_);
  --job->slices_out_;
  if (!closed_.ok() || ++slice.retries > kMaxRetries) {
    end_if_done(std::move(lock), *job, closed_.ok() ? why : closed_);
    return;
  }
  const Status queued = attempt([&] {
    if (job->failure_.ok()) queue_for(slice).push_front(slice);
  });
  end_if_done(std::move(lock), *job, queued);
}

void Backlog::drop(Slice slice, const Status& why) {
  trace(slice, "was dropped", &why);
  const std::shared_ptr<Job> job = std::move(slice.job);
  std::unique_lock lock(mutex_);
  --job->slices_out_;
  end_if_done(std::move(lock), *job, closed_.ok() ? why : closed_);
}

void Backlog::fail(const std::shared_ptr<Job>& job, const Status& why) {
  end_if_done(std::unique_lock(mutex_), *job, why);
}

bool Backlog::has_failed(const Job& job) {
  const std::scoped_lock lock(mutex_);
  return !job.failure_.ok();
}

void Backlog::close(const Status& why) {
  std::unique_lock lock(mutex_);
  if (closed_.ok()) closed_ = why;
  const auto queued = std::exchange(queues_, {});
  lock.unlock();
  for (const auto& [affinity, queues] : queued) {
    for (const Queue* queue : {&queues.urgent, &queues.bulk}) {
      for (const Slice& remainder : *queue) fail(remainder.job, why);
    }
  }
}

void Backlog::end_if_done(std::unique_lock<std::mutex> lock, Job& job, const Status& failure) {
  if (job.ended_) return;
  if (job.failure_.ok()) job.failure_ = failure;
  if (job.slices_out_ > 0 || (job.failure_.ok() && job.bytes_left_ > 0)) return;
  job.ended_ = true;
  ++jobs_ended_;
  if (job.urgent_) --urgent_jobs_;
  lock.unlock();
  job.moved(job.failure_);
}

}  // namespace towline
