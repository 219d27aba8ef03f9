#include <algorithm>

#include <towline/transport/tcp/responder.hpp>

namespace towline::tcp {
namespace {

constexpr std::byte kAcknowledgement{1};
// Steps before the lane's other streams get their turn.
constexpr int kStepsPerTurn = 12;

Status refusal(std::string_view what) { return {Code::kAccess, text("this side asked ", what)}; }

}  // namespace

Responder::Responder(Loop& lane, Descriptor socket, InletSetup setup)
    : lane_(lane), socket_(lane, std::move(socket)), setup_(std::move(setup)) {
  io_.append(&header_, sizeof header_);
}

void Responder::start() {
  lane_.post([self = shared_from_this()] { self->pump(); });
}

void Responder::close() {
  lane_.post([self = shared_from_this()] { self->shut(); });
}

void Responder::shut() {
  socket_.close();
  io_.clear();
  loan_ = nullptr;
}

void Responder::pump() {
  if (!socket_.is_open()) return;
  for (int steps = 0; steps < kStepsPerTurn; ++steps) {
    const bool sends = step_ == Step::kAcknowledge || (step_ == Step::kData && header_.writes == 0);
    Status status = sends ? io_.send(socket_.descriptor()) : io_.receive(socket_.descriptor());
    if (status.ok() && !io_.done()) {
      const Task again = [self = shared_from_this()] { self->pump(); };
      sends ? socket_.when_writable(again) : socket_.when_readable(again);
      return;
    }
    if (status.ok()) status = next_step();
    if (!status.ok()) {
      setup_.on_failure(status);
      return;
    }
  }
  start();
}

Status Responder::next_step() {
  io_.clear();
  loan_ = nullptr;
  if (step_ == Step::kHeader) {
    if (header_.writes > 1 || header_.more >= SliceHeader::kMaxRegions) {
      return refusal("in a way that the protocol does not allow");
    }
    regions_.resize(header_.more + 1);
    regions_[0] = header_.first;
    io_.append(regions_.data() + 1, header_.more * sizeof(Region));
    step_ = Step::kRegions;
  } else if (step_ == Step::kRegions) {
    step_ = Step::kData;
    return list_data();
  } else if (step_ == Step::kData && header_.writes != 0) {
    io_.append(&kAcknowledgement, 1);
    step_ = Step::kAcknowledge;
  } else {
    io_.append(&header_, sizeof header_);
    step_ = Step::kHeader;
  }
  return {};
}

Status Responder::list_data() {
  loan_ = setup_.find_loan(header_.grant);
  if (!loan_) return refusal("for a grant that it does not hold");
  if (header_.writes != 0 && !loan_->writable) return refusal("to write to a read-only grant");
  const uint64_t size = loan_->memory.size();
  Memory::Locator locator(loan_->memory);
  for (Region region : regions_) {
    if (region.start > size || region.size > size - region.start) {
      return refusal("for bytes outside the grant");
    }
    if (io_.size() + region.size > SliceHeader::kMaxBytes) return refusal("for too large a slice");
    while (region.size > 0) {
      const std::span bytes = locator.at(region.start);
      const uint64_t taken = std::min(bytes.size(), region.size);
      io_.append(bytes.data(), taken);
      region = {region.start + taken, region.size - taken};
    }
  }
  return {};
}

}  // namespace towline::tcp
