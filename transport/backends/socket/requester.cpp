#include <poll.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include <towline/common/debug.hpp>
#include <towline/transport/backends/socket/requester.hpp>

namespace towline::sockets {
namespace {

// The bytes in flight on one stream cover a round trip at 100 Gb/s, and are few enough that the
// streams end together.
constexpr uint64_t kWindowBytes = 4 * kMiB;
constexpr size_t kWindowSlices = 256;
// Large slices take fewer requests. They also keep two copying threads from contending for the lock
// of one page table, which covers 2 MiB.
constexpr uint64_t kLargestSlice = 4 * kMiB;
// The longest poll is a few times what sleeping and being woken would cost.
constexpr auto kLongestPoll = std::chrono::microseconds(100);
constexpr int kWaitsAfterFailedPoll = 16;

bool was_reset(int socket) {
  pollfd watched{socket, 0, 0};
  return ::poll(&watched, 1, 0) > 0;
}

/// Zeroes the destination of a read that the target has fenced, because the read may have brought
/// bytes that were written after the grant ended.
void wipe(const Slice& slice) {
  for (SegmentCursor cursor(slice); !cursor.done();) {
    const std::span local = cursor.step().local;
    std::memset(local.data(), 0, local.size());
    cursor.advance(local.size());
  }
}

}  // namespace

Requester::Requester(Loop& lane, Descriptor socket, std::shared_ptr<Requester> urgent_stream,
                     LinkSetup setup, std::shared_ptr<DirectCopier> copier, Duration stall_timeout)
    : lane_(lane),
      socket_(lane, std::move(socket)),
      stalls_(lane, stall_timeout),
      urgent_stream_(std::move(urgent_stream)),
      setup_(std::move(setup)),
      copier_(std::move(copier)) {}

void Requester::wake() {
  paused_ = false;
  schedule();
}

void Requester::wake_here() {
  paused_ = false;
  if (!lane_.try_run([this] { pump(); })) schedule();
}

void Requester::busy_poll(const Event& ended) {
  if (waits_to_skip_ > 0) {
    --waits_to_skip_;
    return;
  }
  for (const auto limit = Clock::now() + kLongestPoll; !ended.done();) {
    if (Clock::now() > limit) {
      waits_to_skip_ = kWaitsAfterFailedPoll;
      return;
    }
    lane_.try_run([this] { pump(); });
  }
}

void Requester::schedule() { wakeup_.request<&Requester::pump>(lane_, *this); }

void Requester::abandon(const std::shared_ptr<Job>& job) {
  lane_.post([self = shared_from_this(), job] {
    for (SliceRequest& request : self->requests_) {
      if (request.slice.job != job || request.header.opcode == kFetch) continue;
      const Status detached = attempt([&] {
        if (request.header.opcode == kWrite) request.stray = request.lease->stray_writes.add();
        request.outgoing.detach(true);
        request.incoming.detach(false);
      });
      if (!detached.ok()) continue;  // With no spare buffer, the slice is waited for.
      Slice taken = request.slice;
      request.slice.job = nullptr;
      self->setup_.backlog->drop(std::move(taken));
    }
  });
}

void Requester::close() {
  lane_.post([self = shared_from_this()] { self->shut(); });
}

void Requester::pump() {
  if (!socket_.is_open()) return;
  Status status;
  const Status thrown = attempt([&] {
    status = receive_answers();
    if (status.ok()) status = send_requests();
  });
  if (!thrown.ok()) {
    fail(thrown);
    return;
  }
  if (!status.ok()) {
    socket_.close();
    stalls_.after_grace([self = shared_from_this(), status] { self->fail(status); });
    return;
  }
  if (requests_.empty()) return;
  const Task again = [self = shared_from_this()] { self->pump(); };
  if (sent_ < requests_.size()) socket_.when_writable(again);
  if (sent_ > 0) socket_.when_readable(again);
  stalls_.watch(shared_from_this());
}

bool Requester::has_room() const {
  // However large a slice is, the next is asked for while it is still on its way.
  return requests_.size() < 2 ||
         (in_flight_.bytes() < kWindowBytes && requests_.size() < kWindowSlices);
}

Status Requester::send_requests() {
  using Outcome = DirectCopier::Outcome;
  for (uint64_t copied = 0; copied < Backlog::kSliceBytes;) {
    for (; sent_ < requests_.size(); ++sent_) {
      IoList& outgoing = requests_[sent_].outgoing;
      const size_t before = outgoing.size();
      Status status = outgoing.send(socket_.descriptor());
      if (outgoing.size() < before) stalls_.progress();
      if (!status.ok() || !outgoing.done()) return status;
    }
    if (paused_ || !has_room()) return {};
    std::optional<Slice> slice = setup_.backlog->take({.urgent_only = !urgent_stream_,
                                                       .carries_bulk = in_flight_.has_bulk(),
                                                       .max_bytes = kLargestSlice});
    if (!slice) return {};
    if (slice->job->batch().needs_nic()) {
      slice->job->note_no_nic();
      setup_.backlog->drop(std::move(*slice),
                           {Code::kConnection, "no NIC is left to reach the GPU's memory"});
      continue;
    }

    const bool direct = copier_ && slice->job->batch().reads();
    const Outcome outcome = direct ? copier_->read(*slice) : Outcome::kUnable;
    if (outcome == Outcome::kCopied) {
      copied += std::max(slice->bytes, Backlog::kSliceBytes / kWindowSlices);
      setup_.backlog->land(std::move(*slice));
      continue;
    }
    if (outcome == Outcome::kFenced) wipe(*slice);
    const bool may_fetch = copier_ && copier_->target_can_fetch() && slice->retries == 0;
    const Status listed = attempt([&] { requests_.emplace_back(*slice, may_fetch, !copier_); });
    listed.ok() ? in_flight_.add(*slice) : setup_.backlog->drop(std::move(*slice), listed);
    if (outcome == Outcome::kFenced) return hung_up();
  }
  schedule();  // The lane's other streams get their turn first.
  return {};
}

Status Requester::receive_answers() {
  // This receives at most half a window, so that new requests go out before the target runs dry.
  uint64_t received = 0;
  while (sent_ > 0 && received < kWindowBytes / 2) {
    SliceRequest& request = requests_.front();
    const size_t before = request.incoming.size();
    Status status = request.incoming.receive(socket_.descriptor());
    if (request.incoming.size() < before) {
      stalls_.progress();
      // A target resets the socket before it reuses pages that it has spliced. A receive that ran
      // dry would have failed on a reset socket, so only the one that ends the slice needs a check.
      const bool ran_dry = status.ok() && !request.incoming.done();
      if (!ran_dry && request.header.opcode == kSplicedRead && request.slice.job &&
          was_reset(socket_.descriptor())) {
        wipe(request.slice);
        return hung_up();
      }
    }
    if (!status.ok() || !request.incoming.done()) return status;

    if (request.answer != Acknowledgement::kDone && request.header.opcode != kFetch) {
      return {Code::kConnection, "the peer broke the protocol: an answer is damaged"};
    }
    if (request.header.opcode != kConfirmLease) received += request.slice.bytes;
    complete_oldest();
  }
  return {};
}

void Requester::complete_oldest() {
  const SliceOpcode opcode = requests_.front().header.opcode;
  const Acknowledgement answer = requests_.front().answer;
  Slice slice = std::move(requests_.front().slice);
  requests_.pop_front();
  --sent_;
  if (opcode != kConfirmLease) in_flight_.remove(slice);
  if (!slice.job) return;
  if (answer == Acknowledgement::kDenied) copier_->stop_fetches();
  if (answer != Acknowledgement::kDone) {
    setup_.backlog->put_back(std::move(slice), {Code::kAccess, "the peer cannot fetch it"});
  } else if (opcode == kSplicedRead && !has_spliced_read_for(*slice.job)) {
    urgent_stream_->confirm_lease(std::move(slice));
  } else {
    setup_.backlog->land(std::move(slice));
  }
}

// If the job has a later spliced read on this stream, this one needs no confirmation. The job
// cannot end before the later read is confirmed, and that covers every read before it.
bool Requester::has_spliced_read_for(const Job& job) const {
  return std::ranges::any_of(requests_, [&](const SliceRequest& request) {
    return request.slice.job.get() == &job && request.header.opcode == kSplicedRead;
  });
}

void Requester::confirm_lease(Slice&& spliced) {
  const bool posted = lane_.post([self = shared_from_this(), slice = spliced] {
    // The job may have failed while this task was queued, when `abandon` could not find the slice.
    if (self->shut_ || self->setup_.backlog->has_failed(*slice.job)) {
      self->setup_.backlog->drop(slice);
      return;
    }
    const Status listed = attempt([&] { self->requests_.emplace_back(slice); });
    listed.ok() ? self->pump() : self->setup_.backlog->drop(slice, listed);
  });
  if (!posted) setup_.backlog->drop(std::move(spliced));
}

void Requester::fail(const Status& why) {
  TOWLINE_DEBUG("link to ", setup_.peer, ": a stream failed: ", why.message());
  setup_.on_failure(why);
  setup_.backlog->close(why);
  shut();
}

void Requester::shut() {
  if (copier_) {
    copier_->fence();
    const auto is_fetch = [](const SliceRequest& each) { return each.header.opcode == kFetch; };
    if (std::ranges::any_of(requests_, is_fetch)) copier_->abandon_fetches();
  }
  socket_.close();
  stalls_.cancel();
  shut_ = true;
  sent_ = 0;
  while (!requests_.empty()) {
    Slice slice = std::move(requests_.front().slice);
    requests_.pop_front();
    if (slice.job) setup_.backlog->drop(std::move(slice));
  }
}

}  // namespace towline::sockets
