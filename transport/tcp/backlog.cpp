#include <algorithm>
#include <cstring>
#include <utility>

#include <towline/transport/tcp/backlog.hpp>
#include <towline/transport/tcp/wire.hpp>

namespace towline::tcp {
namespace {

constexpr size_t kMaxPieces = 1024;
static_assert(kMaxPieces <= SliceHeader::kMaxRegions);

std::vector<std::byte> frame(GrantId grant, bool writes, std::span<const Region> regions) {
  const SliceHeader header{grant, writes ? 1U : 0U, static_cast<uint32_t>(regions.size() - 1),
                           regions.front()};
  const std::span more = std::as_bytes(regions.subspan(1));
  std::vector<std::byte> bytes(sizeof header + more.size() + 1);
  std::memcpy(bytes.data(), &header, sizeof header);
  std::ranges::copy(more, bytes.begin() + sizeof header);
  return bytes;
}

}  // namespace

bool Backlog::add(const std::shared_ptr<Job>& job) {
  std::unique_lock lock(mutex_);
  const bool alone = ++live_ == 1;
  job->failure_ = closed_;
  if (closed_.ok()) uncut_.push_back(job);
  settle(std::move(lock), *job);
  return alone;
}

std::optional<Slice> Backlog::take() {
  Slice slice;
  std::vector<Region> remote;
  std::vector<std::span<std::byte>> local;
  bool writes = false;
  {
    const std::scoped_lock lock(mutex_);
    // Failed jobs are dropped here, so that failing one does not search the queue.
    while (!uncut_.empty() && !uncut_.front()->failure_.ok()) uncut_.pop_front();
    if (uncut_.empty()) return std::nullopt;
    slice.job = uncut_.front();
    Job& job = *slice.job;
    const Batch& batch = job.batch_;
    while (!job.cursor_.done() && slice.bytes < kSliceBytes && local.size() < kMaxPieces) {
      const Piece piece = job.cursor_.piece();
      const std::span bytes = job.local_.at(batch.local_offset(piece));
      const uint64_t size = std::min({piece.size, bytes.size(), kSliceBytes - slice.bytes});
      local.push_back(bytes.first(size));
      if (!remote.empty() && remote.back().end() == batch.remote_offset(piece)) {
        remote.back().size += size;
      } else {
        remote.push_back({batch.remote_offset(piece), size});
      }
      slice.bytes += size;
      job.cursor_.advance(size);
    }
    ++job.slices_out_;
    slice.lease = batch.lease;
    writes = batch.direction == Direction::kWrite;
    if (job.cursor_.done()) uncut_.pop_front();
  }

  slice.framing = frame(slice.lease->grant, writes, remote);
  slice.outgoing.append(slice.framing.data(), slice.framing.size() - 1);
  if (writes) slice.incoming.append(&slice.framing.back(), 1);
  IoList& data = writes ? slice.outgoing : slice.incoming;
  for (const std::span bytes : local) data.append(bytes.data(), bytes.size());
  return slice;
}

void Backlog::give_back(const std::shared_ptr<Job>& job, bool answered) {
  std::unique_lock lock(mutex_);
  --job->slices_out_;
  if (!answered && job->failure_.ok()) {
    job->failure_ = closed_.ok() ? Status(Code::kConnection, "a data stream closed") : closed_;
  }
  settle(std::move(lock), *job);
}

void Backlog::fail(const std::shared_ptr<Job>& job, Status why) {
  std::unique_lock lock(mutex_);
  if (job->failure_.ok()) job->failure_ = std::move(why);
  settle(std::move(lock), *job);
}

void Backlog::close(const Status& why) {
  std::unique_lock lock(mutex_);
  if (closed_.ok()) closed_ = why;
  const auto jobs = std::exchange(uncut_, {});
  lock.unlock();
  for (const auto& job : jobs) fail(job, why);
}

void Backlog::settle(std::unique_lock<std::mutex> lock, Job& job) {
  if (job.ended_ || job.slices_out_ > 0 || (job.failure_.ok() && !job.cursor_.done())) return;
  job.ended_ = true;
  --live_;
  Status outcome = job.failure_;
  lock.unlock();
  job.batch_.end(std::move(outcome));
}

}  // namespace towline::tcp
