#include <sys/socket.h>

#include <algorithm>

#include <towline/common/debug.hpp>
#include <towline/transport/backends/socket/responder.hpp>

namespace towline::sockets {
namespace {

// A stream runs at most this many phases before the lane's other streams get their turn.
constexpr int kPhasesPerTurn = 12;

Status refusal(std::string_view what) { return {Code::kAccess, text("this side asked ", what)}; }

/// Discards what the socket has not sent. Without this, the kernel would go on sending spliced
/// pages, whatever they hold by then.
void drop_unsent(int socket) {
  // Unlike an abortive close, dissolving the connection works while a forked child shares it.
  if (const sockaddr nowhere{AF_UNSPEC, {}}; ::connect(socket, &nowhere, sizeof nowhere) == 0)
    return;
  const linger abortive{1, 0};
  ::setsockopt(socket, SOL_SOCKET, SO_LINGER, &abortive, sizeof abortive);
}

}  // namespace

Responder::Responder(Lane& lane, Descriptor socket, TargetEndpointSetup setup,
                     std::shared_ptr<DirectCopier> copier)
    : lane_(lane),
      socket_(lane.loop, std::move(socket)),
      setup_(std::move(setup)),
      copier_(std::move(copier)) {
  io_.append(&header_, sizeof header_);
}

void Responder::start() {
  lane_.loop.post([self = shared_from_this()] { self->pump(); });
}

void Responder::close() {
  // The socket may hold spliced pages of any lease, so all are held until it has been reset.
  auto held = lane_.splice_pipe ? setup_.leases->all() : decltype(setup_.leases->all())();
  lane_.loop.post([self = shared_from_this(), held = std::move(held)] { self->shut(); });
}

void Responder::shut() {
  if (has_spliced_ && socket_.is_open()) drop_unsent(socket_.descriptor());
  socket_.close();
  io_.clear();
  lease_ = nullptr;
}

void Responder::pump() {
  if (!socket_.is_open()) return;
  Status status;
  if (Status thrown = attempt([&] { status = take_turn(); }); !thrown.ok())
    status = std::move(thrown);
  if (!status.ok()) setup_.on_failure(status);
}

Status Responder::take_turn() {
  for (int phases = 0; phases < kPhasesPerTurn; ++phases) {
    const bool sends =
        phase_ == ResponderPhase::kAcknowledge || (phase_ == ResponderPhase::kData && reads());
    SplicePipe* splice_pipe =
        header_.opcode == kSplicedRead && lane_.splice_pipe ? &*lane_.splice_pipe : nullptr;
    has_spliced_ |= splice_pipe != nullptr;
    Status status =
        sends ? io_.send(socket_.descriptor(), splice_pipe) : io_.receive(socket_.descriptor());
    if (status.ok() && !io_.done()) {
      const Task again = [self = shared_from_this()] { self->pump(); };
      sends ? socket_.when_writable(again) : socket_.when_readable(again);
      return {};
    }
    if (status.ok()) status = next_phase();
    if (!status.ok()) return status;
  }
  start();
  return {};
}

Status Responder::next_phase() {
  io_.clear();
  lease_ = nullptr;
  if (phase_ == ResponderPhase::kHeader) return expect_regions();
  if (phase_ == ResponderPhase::kRegions) {
    phase_ = ResponderPhase::kData;
    const Status listed = list_data();
    return listed.ok() && header_.opcode == kFetch ? fetch() : listed;
  }
  if (phase_ == ResponderPhase::kData && !reads()) {
    acknowledge(Acknowledgement::kDone);
  } else {
    io_.append(&header_, sizeof header_);
    phase_ = ResponderPhase::kHeader;
    if (lane_.urgent_only) lane_.loop.expect_more();
  }
  return {};
}

Status Responder::expect_regions() {
  const bool fetches = header_.opcode == kFetch;
  if (header_.opcode > kConfirmLease || (fetches && !copier_) ||
      header_.more >= SliceHeader::kMaxRegions ||
      header_.sources > (fetches ? SliceHeader::kMaxRegions : 0)) {
    return refusal("in a way that the protocol does not allow");
  }
  regions_.resize(1 + header_.more + header_.sources);
  regions_[0] = header_.first;
  io_.append(regions_.data() + 1, (regions_.size() - 1) * sizeof(Region));
  phase_ = ResponderPhase::kRegions;
  return {};
}

Status Responder::fetch() {
  const std::span sources = std::span(regions_).last(header_.sources);
  uint64_t total = 0;
  for (const Region& source : sources) total += std::min(source.size, SliceHeader::kMaxBytes + 1);
  if (total != io_.size()) return refusal("for a fetch whose two sides differ in size");
  using enum DirectCopier::Outcome;
  const DirectCopier::Outcome outcome = copier_->fetch(io_.parts(), sources);
  if (outcome == kFenced) return {Code::kConnection, "this side hung up"};
  const auto failure = outcome == kDenied ? Acknowledgement::kDenied : Acknowledgement::kUnable;
  acknowledge(outcome == kCopied ? Acknowledgement::kDone : failure);
  return {};
}

void Responder::acknowledge(Acknowledgement answer) {
  io_.clear();
  lease_ = nullptr;
  answer_ = answer;
  io_.append(&answer_, sizeof answer_);
  phase_ = ResponderPhase::kAcknowledge;
}

Status Responder::list_data() {
  lease_ = setup_.leases->find(header_.grant);
  if (!lease_) return refusal("for a grant that it does not hold");
  if (writes() && !lease_->writable) return refusal("to write to a read-only grant");
  if (header_.opcode == kConfirmLease) {
    TOWLINE_DEBUG("peer ", setup_.peer, ": confirms its lease on grant ",
                  static_cast<uint64_t>(header_.grant));
    return {};
  }
  if (lease_->memory.on_device()) return refusal("for a GPU's memory, which no stream can reach");
  Memory::Locator locator(lease_->memory);
  Footprint::GapChecker footprint(lease_->footprint.get());
  for (const Region& region : std::span(regions_).first(header_.more + 1)) {
    if (!lease_->memory.holds(region) || !footprint.holds(region)) {
      return refusal("for bytes outside the grant");
    }
    if (io_.size() + region.size > SliceHeader::kMaxBytes) return refusal("for too large a slice");
    locator.each_part(region,
                      [&](std::span<std::byte> part) { io_.append(part.data(), part.size()); });
  }
  TOWLINE_DEBUG("peer ", setup_.peer, ": ", reads() ? "reads " : "writes ", io_.size(),
                " bytes of grant ", static_cast<uint64_t>(header_.grant));
  return {};
}

}  // namespace towline::sockets
