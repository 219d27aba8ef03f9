#include <utility>

#include <towline/transport/tcp/requester.hpp>

namespace towline::tcp {
namespace {

// Enough to cover a round trip at 100 Gb/s, and little enough that the streams end together.
constexpr uint64_t kWindowBytes = 4 * kMiB;
constexpr size_t kWindowSlices = 256;
constexpr auto kGrace = std::chrono::milliseconds(100);

}  // namespace

Requester::Requester(Loop& lane, Descriptor socket, std::shared_ptr<Backlog> backlog,
                     Duration patience, std::function<void(Status)> on_failure)
    : lane_(lane),
      socket_(lane, std::move(socket)),
      stalls_(lane, patience),
      grace_(lane),
      backlog_(std::move(backlog)),
      on_failure_(std::move(on_failure)) {}

void Requester::wake() {
  lane_.post([self = shared_from_this()] { self->pump(); });
}

void Requester::abandon(const std::shared_ptr<Job>& job) {
  lane_.post([self = shared_from_this(), job] {
    for (Slice& slice : self->slices_) {
      if (slice.job != job) continue;
      slice.outgoing.detach(true);
      slice.incoming.detach(false);
      self->backlog_->give_back(std::exchange(slice.job, nullptr), false);
    }
  });
}

void Requester::close() {
  lane_.post([self = shared_from_this()] { self->shut(); });
}

void Requester::pump() {
  if (!socket_.is_open()) return;
  Status status = receive_answers();
  if (status.ok()) status = send_requests();
  if (!status.ok()) {
    // An owner that hangs up says why on the control channel, and that is the better message.
    socket_.close();
    grace_.start(kGrace, [self = shared_from_this(), status] { self->fail(status); });
    return;
  }
  if (slices_.empty()) return;
  const Task again = [self = shared_from_this()] { self->pump(); };
  if (!slices_.back().outgoing.done()) socket_.when_writable(again);
  if (slices_.front().outgoing.done()) socket_.when_readable(again);
  stalls_.watch(shared_from_this());
}

Status Requester::send_requests() {
  while (true) {
    if (!slices_.empty() && !slices_.back().outgoing.done()) {
      IoList& outgoing = slices_.back().outgoing;
      const size_t before = outgoing.size();
      Status status = outgoing.send(socket_.descriptor());
      if (outgoing.size() < before) stalls_.progress();
      if (!status.ok() || !outgoing.done()) return status;
    }
    if (bytes_in_flight_ >= kWindowBytes || slices_.size() >= kWindowSlices) return {};
    std::optional<Slice> slice = backlog_->take();
    if (!slice) return {};
    bytes_in_flight_ += slice->bytes;
    slices_.push_back(std::move(*slice));
  }
}

Status Requester::receive_answers() {
  // Half a window at most, so that new requests go out before the owner runs dry.
  uint64_t received = 0;
  while (!slices_.empty() && slices_.front().outgoing.done() && received < kWindowBytes / 2) {
    IoList& incoming = slices_.front().incoming;
    const size_t before = incoming.size();
    Status status = incoming.receive(socket_.descriptor());
    if (incoming.size() < before) stalls_.progress();
    if (!status.ok() || !incoming.done()) return status;

    const std::shared_ptr<Job> job = std::move(slices_.front().job);
    received += slices_.front().bytes;
    bytes_in_flight_ -= slices_.front().bytes;
    slices_.pop_front();
    if (job) backlog_->give_back(job, true);
  }
  return {};
}

void Requester::fail(const Status& why) {
  on_failure_(why);
  backlog_->close(why);
  shut();
}

void Requester::shut() {
  socket_.close();
  stalls_.cancel();
  grace_.cancel();
  for (const Slice& slice : std::exchange(slices_, {})) {
    if (slice.job) backlog_->give_back(slice.job, false);
  }
}

}  // namespace towline::tcp
