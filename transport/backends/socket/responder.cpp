#include <sys/socket.h>

#include <algorithm>

#include <towline/transport/backends/socket/responder.hpp>

namespace towline::sockets {
namespace {

// Steps before the lane's other streams get their turn.
constexpr int kStepsPerTurn = 12;

Status refusal(std::string_view what) { return {Code::kAccess, text("this side asked ", what)}; }

/// Otherwise the kernel would go on sending spliced pages, whatever they hold by then.
void drop_unsent(int socket) {
  // Unlike an abortive close, dissolving the connection works while a forked child shares it.
  if (const sockaddr nowhere{AF_UNSPEC, {}}; ::connect(socket, &nowhere, sizeof nowhere) == 0)
    return;
  const linger abortive{1, 0};
  ::setsockopt(socket, SOL_SOCKET, SO_LINGER, &abortive, sizeof abortive);
}

}  // namespace

Responder::Responder(Lane& lane, Descriptor socket, TargetEndpointSetup setup,
                     std::shared_ptr<DirectCopier> shortcut)
    : lane_(lane),
      socket_(lane.loop, std::move(socket)),
      setup_(std::move(setup)),
      shortcut_(std::move(shortcut)) {
  io_.append(&header_, sizeof header_);
}

void Responder::start() {
  lane_.loop.post([self = shared_from_this()] { self->pump(); });
}

void Responder::close() {
  // The socket may hold spliced pages of any loan, so none goes back until it has been reset.
  auto held = lane_.conduit ? setup_.loans->all() : decltype(setup_.loans->all())();
  lane_.loop.post([self = shared_from_this(), held = std::move(held)] { self->shut(); });
}

void Responder::shut() {
  if (has_spliced_ && socket_.is_open()) drop_unsent(socket_.descriptor());
  socket_.close();
  io_.clear();
  loan_ = nullptr;
}

void Responder::pump() {
  if (!socket_.is_open()) return;
  Status status;
  if (Status thrown = attempt([&] { status = take_turn(); }); !thrown.ok())
    status = std::move(thrown);
  if (!status.ok()) setup_.on_failure(status);
}

Status Responder::take_turn() {
  for (int steps = 0; steps < kStepsPerTurn; ++steps) {
    const bool sends = step_ == Step::kAcknowledge || (step_ == Step::kData && reads());
    SplicePipe* conduit =
        header_.verb == Verb::kBorrow && lane_.conduit ? &*lane_.conduit : nullptr;
    has_spliced_ |= conduit != nullptr;
    Status status =
        sends ? io_.send(socket_.descriptor(), conduit) : io_.receive(socket_.descriptor());
    if (status.ok() && !io_.done()) {
      const Task again = [self = shared_from_this()] { self->pump(); };
      sends ? socket_.when_writable(again) : socket_.when_readable(again);
      return {};
    }
    if (status.ok()) status = next_step();
    if (!status.ok()) return status;
  }
  start();
  return {};
}

Status Responder::next_step() {
  io_.clear();
  loan_ = nullptr;
  if (step_ == Step::kHeader) return expect_regions();
  if (step_ == Step::kRegions) {
    step_ = Step::kData;
    const Status listed = list_data();
    return listed.ok() && header_.verb == Verb::kFetch ? fetch() : listed;
  }
  if (step_ == Step::kData && !reads()) {
    acknowledge(Acknowledgement::kDone);
  } else {
    io_.append(&header_, sizeof header_);
    step_ = Step::kHeader;
    if (lane_.express) lane_.loop.expect_more();
  }
  return {};
}

Status Responder::expect_regions() {
  const bool fetches = header_.verb == Verb::kFetch;
  if (header_.verb > Verb::kVouch || (fetches && !shortcut_) ||
      header_.more >= SliceHeader::kMaxRegions ||
      header_.sources > (fetches ? SliceHeader::kMaxRegions : 0)) {
    return refusal("in a way that the protocol does not allow");
  }
  regions_.resize(1 + header_.more + header_.sources);
  regions_[0] = header_.first;
  io_.append(regions_.data() + 1, (regions_.size() - 1) * sizeof(Region));
  step_ = Step::kRegions;
  return {};
}

Status Responder::fetch() {
  const std::span sources = std::span(regions_).last(header_.sources);
  uint64_t total = 0;
  for (const Region& source : sources) total += std::min(source.size, SliceHeader::kMaxBytes + 1);
  if (total != io_.size()) return refusal("for a fetch whose two sides differ in size");
  using enum DirectCopier::Outcome;
  const DirectCopier::Outcome outcome = shortcut_->fetch(io_.parts(), sources);
  if (outcome == kSevered) return {Code::kConnection, "this side hung up"};
  const auto failure = outcome == kDenied ? Acknowledgement::kDenied : Acknowledgement::kUnable;
  acknowledge(outcome == kCopied ? Acknowledgement::kDone : failure);
  return {};
}

void Responder::acknowledge(Acknowledgement answer) {
  io_.clear();
  loan_ = nullptr;
  answer_ = answer;
  io_.append(&answer_, sizeof answer_);
  step_ = Step::kAcknowledge;
}

Status Responder::list_data() {
  loan_ = setup_.loans->find(header_.grant);
  if (!loan_) return refusal("for a grant that it does not hold");
  if (writes() && !loan_->writable) {
    return refusal("to write to a read-only grant");
  }
  if (header_.verb == Verb::kVouch) return {};
  if (loan_->memory.on_device()) return refusal("for a GPU's memory, which no stream can reach");
  Memory::Locator locator(loan_->memory);
  Footprint::Checker footprint(loan_->footprint.get());
  for (const Region& region : std::span(regions_).first(header_.more + 1)) {
    if (!loan_->memory.holds(region) || !footprint.holds(region)) {
      return refusal("for bytes outside the grant");
    }
    if (io_.size() + region.size > SliceHeader::kMaxBytes) return refusal("for too large a slice");
    locator.each_part(region,
                      [&](std::span<std::byte> part) { io_.append(part.data(), part.size()); });
  }
  return {};
}

}  // namespace towline::sockets
