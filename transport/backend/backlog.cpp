#include <algorithm>
#include <array>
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
  const Status queued = !closed_.ok() ? closed_ : attempt([&] {
    queue_for(*job).push_back({job, Plan::Cursor(plan), plan.nbytes(), urgent});
  });
  if (!queued.ok()) end_if_done(std::move(lock), *job, queued);
  return scope;
}

Backlog::Queue& Backlog::queue_for(const Job& job) {
  return (job.urgent_ ? urgent_ : bulk_).try_emplace(job.batch().near, recycler()).first->second;
}

Backlog::Queue* Backlog::oldest_queue(Queues& queues, const SliceLimits& limits) {
  Queue* oldest = nullptr;
  for (auto& [near, queue] : queues) {
    // Failed jobs are dropped here, so that failing one does not search the queue.
    while (!queue.empty() && !queue.front().job->failure_.ok()) queue.pop_front();
    const Rails usable = near & limits.alive;
    if (queue.empty() || (usable != 0 && (usable & limits.rail) == 0)) continue;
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
  slice.bytes = 0;
  for (size_t pieces = 0; slice.bytes < most && pieces < limits.max_pieces; ++pieces) {
    const uint64_t size = std::min(remainder.start.piece().size, most - slice.bytes);
    remainder.start.advance(size);
    slice.bytes += size;
  }
  ++slice.job->slices_out_;
  remainder.bytes -= slice.bytes;
  if (remainder.bytes == 0) queue.pop_front();
  return slice;
}

std::optional<Slice> Backlog::take(const SliceLimits& limits) {
  std::unique_lock lock(mutex_);
  Queue* urgent = oldest_queue(urgent_, limits);
  const bool bulk_is_due = urgent == nullptr || urgent_streak_ >= kMaxUrgentStreak;
  Queue* bulk = bulk_is_due && !limits.urgent_only ? oldest_queue(bulk_, limits) : nullptr;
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
    if (job->failure_.ok()) queue_for(*job).push_front(std::move(slice));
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
  const std::array<Queues, 2> both{std::exchange(urgent_, {}), std::exchange(bulk_, {})};
  lock.unlock();
  for (const Queues& queues : both) {
    for (const auto& [near, queue] : queues) {
      for (const Slice& remainder : queue) fail(remainder.job, why);
    }
  }
}

void Backlog::end_if_done(std::unique_lock<std::mutex> lock, Job& job, const Status& failure) {
  if (job.ended_) return;
  if (job.failure_.ok()) job.failure_ = failure;
  if (job.slices_out_ > 0 || (job.failure_.ok() && job.bytes_left_ > 0)) return;
  job.ended_ = true;
  if (job.urgent_) --urgent_jobs_;
  lock.unlock();
  job.moved(job.failure_);
}

}  // namespace towline
