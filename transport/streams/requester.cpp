#include <utility>

#include <towline/transport/streams/requester.hpp>

namespace towline::streams {
namespace {

// Enough to cover a round trip at 100 Gb/s, and little enough that the streams end together.
constexpr uint64_t kWindowBytes = 4 * kMiB;
constexpr size_t kWindowSlices = 256;

}  // namespace

Requester::Requester(Loop& lane, Descriptor socket, bool express, Setup setup)
    : lane_(lane),
      socket_(lane, std::move(socket)),
      stalls_(lane, setup.patience),
      express_(express),
      setup_(std::move(setup)) {}

void Requester::wake() {
  resting_ = false;
  schedule();
}

void Requester::schedule() { wakeup_.request<&Requester::pump>(lane_, *this); }

void Requester::abandon(const std::shared_ptr<Job>& job) {
  lane_.post([self = shared_from_this(), job] {
    for (Request& request : self->requests_) {
      if (request.slice.job != job || request.header.verb == Verb::kFetch) continue;
      request.outgoing.detach(true);
      request.incoming.detach(false);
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
  Status status = receive_answers();
  if (status.ok()) status = send_requests();
  if (!status.ok()) {
    socket_.close();
    stalls_.after_grace([self = shared_from_this(), status] { self->fail(status); });
    return;
  }
  if (requests_.empty()) return;
  const Task again = [self = shared_from_this()] { self->pump(); };
  if (!requests_.back().outgoing.done()) socket_.when_writable(again);
  if (requests_.front().outgoing.done()) socket_.when_readable(again);
  stalls_.watch(shared_from_this());
}

Status Requester::send_requests() {
  using Outcome = Shortcut::Outcome;
  Shortcut* shortcut = setup_.shortcut.get();
  for (uint64_t copied = 0; copied < Backlog::kSliceBytes;) {
    if (!requests_.empty() && !requests_.back().outgoing.done()) {
      IoList& outgoing = requests_.back().outgoing;
      const size_t before = outgoing.size();
      Status status = outgoing.send(socket_.descriptor());
      if (outgoing.size() < before) stalls_.progress();
      if (!status.ok() || !outgoing.done()) return status;
    }
    if (resting_ || load_.bytes() >= kWindowBytes || requests_.size() >= kWindowSlices) return {};
    std::optional<Slice> slice = setup_.backlog->take({express_, load_.has_bulk()});
    if (!slice) return {};

    const bool direct = shortcut != nullptr && slice->job->batch().reads();
    const Outcome outcome = direct ? shortcut->read(*slice) : Outcome::kUnable;
    if (outcome == Outcome::kCopied) {
      copied += std::max(slice->bytes, Backlog::kSliceBytes / kWindowSlices);
      setup_.backlog->land(std::move(*slice));
      continue;
    }
    load_.add(*slice);
    const bool may_fetch =
        shortcut != nullptr && shortcut->is_fetched_from() && slice->setbacks == 0;
    requests_.emplace_back(std::move(*slice), may_fetch);
    if (outcome == Outcome::kSevered) {
      return {Code::kConnection, "the peer closed the connection (did it exit?)"};
    }
  }
  schedule();  // The lane's other streams get their turn first.
  return {};
}

Status Requester::receive_answers() {
  // Half a window at most, so that new requests go out before the owner runs dry.
  uint64_t received = 0;
  while (!requests_.empty() && requests_.front().outgoing.done() && received < kWindowBytes / 2) {
    Request& request = requests_.front();
    const size_t before = request.incoming.size();
    Status status = request.incoming.receive(socket_.descriptor());
    if (request.incoming.size() < before) stalls_.progress();
    if (!status.ok() || !request.incoming.done()) return status;

    const bool unable = request.answer != Acknowledgement::kDone;
    if (unable && request.header.verb != Verb::kFetch) {
      return {Code::kConnection, "the peer broke the protocol: a write's answer is damaged"};
    }
    if (request.answer == Acknowledgement::kDenied) setup_.shortcut->stop_fetches();
    Slice slice = std::move(request.slice);
    requests_.pop_front();
    received += slice.bytes;
    load_.remove(slice);
    if (unable) {
      setup_.backlog->put_back(std::move(slice), {Code::kAccess, "the peer cannot fetch it"});
    } else if (slice.job) {
      setup_.backlog->land(std::move(slice));
    }
  }
  return {};
}

void Requester::fail(const Status& why) {
  setup_.on_failure(why);
  setup_.backlog->close(why);
  shut();
}

void Requester::shut() {
  if (setup_.shortcut) setup_.shortcut->sever();
  socket_.close();
  stalls_.cancel();
  while (!requests_.empty()) {
    Slice slice = std::move(requests_.front().slice);
    requests_.pop_front();
    if (slice.job) setup_.backlog->drop(std::move(slice));
  }
}

}  // namespace towline::streams
