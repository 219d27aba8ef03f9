#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include <towline/transport/backend/backlog.hpp>

namespace towline {
namespace {

// After this many urgent slices in a row bulk gets one, so that it is slowed and never stopped.
constexpr size_t kLongestStreak = 16;
// A path can pass a probe and still carry no data, as with a wrong MTU. That must not loop.
constexpr int kMostSetbacks = 16;
// Larger slices shrink towards the end of a queue, so that its carriers finish together.
constexpr uint64_t kSharesLeft = 8;
constexpr uint64_t kTinyBytes = 64 * kKiB;

}  // namespace

WakeScope Backlog::add(const std::shared_ptr<Job>& job, bool urgent) {
  const Plan& plan = job->batch().plan;
  std::unique_lock lock(mutex_);
  job->turn_ = ++jobs_added_;
  job->urgent_ = urgent;
  job->unlanded_ = plan.nbytes();
  WakeScope demand = WakeScope::kAll;
  if (urgent && ++urgent_jobs_ == 1 && plan.nbytes() <= kSliceBytes) {
    demand = plan.nbytes() <= kTinyBytes ? WakeScope::kTiny : WakeScope::kExpress;
  }
  const Status queued = !closed_.ok() ? closed_ : attempt([&] {
    queue_for(*job).push_back({job, Plan::Cursor(plan), plan.nbytes(), urgent});
  });
  if (!queued.ok()) settle(std::move(lock), *job, queued);
  return demand;
}

Backlog::Queue& Backlog::queue_for(const Job& job) {
  return (job.urgent_ ? urgent_ : bulk_).try_emplace(job.batch().near, recycler()).first->second;
}

Backlog::Queue* Backlog::find(Queues& queues, const SliceLimits& appetite) {
  Queue* oldest = nullptr;
  for (auto& [near, queue] : queues) {
    // Failed jobs are dropped here, so that failing one does not search the queue.
    while (!queue.empty() && !queue.front().job->failure_.ok()) queue.pop_front();
    const Rails usable = near & appetite.alive;
    if (queue.empty() || (usable != 0 && (usable & appetite.rail) == 0)) continue;
    if (oldest == nullptr || queue.front().job->turn_ < oldest->front().job->turn_) oldest = &queue;
  }
  return oldest;
}

Slice Backlog::cut(Queue& queue, const SliceLimits& appetite) {
  Slice& rest = queue.front();
  Slice slice = rest;
  uint64_t share = queue.size() > 1 ? rest.bytes : std::bit_floor(rest.bytes / kSharesLeft);
  if (rest.urgent) share = 0;
  const uint64_t most =
      std::min(rest.bytes, std::max(kSliceBytes, std::min(share, appetite.max_bytes)));
  slice.bytes = 0;
  for (size_t pieces = 0; slice.bytes < most && pieces < appetite.max_pieces; ++pieces) {
    const uint64_t size = std::min(rest.start.piece().size, most - slice.bytes);
    rest.start.advance(size);
    slice.bytes += size;
  }
  ++slice.job->slices_out_;
  rest.bytes -= slice.bytes;
  if (rest.bytes == 0) queue.pop_front();
  return slice;
}

std::optional<Slice> Backlog::take(const SliceLimits& appetite) {
  const std::scoped_lock lock(mutex_);
  Queue* urgent = find(urgent_, appetite);
  if (!appetite.express && (urgent == nullptr || urgent_streak_ >= kLongestStreak)) {
    if (Queue* bulk = find(bulk_, appetite)) {
      urgent_streak_ = 0;
      return cut(*bulk, appetite);
    }
  }
  if (urgent == nullptr || appetite.carries_bulk) return std::nullopt;
  ++urgent_streak_;
  return cut(*urgent, appetite);
}

void Backlog::land(Slice slice) {
  const std::shared_ptr<Job> job = std::move(slice.job);
  std::unique_lock lock(mutex_);
  --job->slices_out_;
  job->unlanded_ -= slice.bytes;
  settle(std::move(lock), *job);
}

void Backlog::put_back(Slice slice, const Status& why) {
  const std::shared_ptr<Job> job = slice.job;
  std::unique_lock lock(mutex_);
  --job->slices_out_;
  if (!closed_.ok() || ++slice.setbacks > kMostSetbacks) {
    settle(std::move(lock), *job, closed_.ok() ? why : closed_);
    return;
  }
  const Status queued = attempt([&] {
    if (job->failure_.ok()) queue_for(*job).push_front(std::move(slice));
  });
  settle(std::move(lock), *job, queued);
}

void Backlog::drop(Slice slice, const Status& why) {
  const std::shared_ptr<Job> job = std::move(slice.job);
  std::unique_lock lock(mutex_);
  --job->slices_out_;
  settle(std::move(lock), *job, closed_.ok() ? why : closed_);
}

void Backlog::fail(const std::shared_ptr<Job>& job, const Status& why) {
  settle(std::unique_lock(mutex_), *job, why);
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
      for (const Slice& rest : queue) fail(rest.job, why);
    }
  }
}

void Backlog::settle(std::unique_lock<std::mutex> lock, Job& job, const Status& failure) {
  if (job.ended_) return;
  if (job.failure_.ok()) job.failure_ = failure;
  if (job.slices_out_ > 0 || (job.failure_.ok() && job.unlanded_ > 0)) return;
  job.ended_ = true;
  if (job.urgent_) --urgent_jobs_;
  lock.unlock();
  job.moved(job.failure_);
}

}  // namespace towline
