#include <array>
#include <utility>

#include <towline/engine/offload/schedule/graph_schedule.hpp>

namespace towline {
namespace {

void copy_between(const Memory& from, const Memory& to, Region bytes, Stream& stream) {
  if (bytes.size == 0) return;
  stream.copy(std::array{Run{from.spans()[0].region().start + bytes.start,
                             to.spans()[0].region().start + bytes.start, bytes.size}});
}

}  // namespace

GraphSchedule::GraphSchedule(HostStore& store, std::vector<Memory> slots, Device& device)
    : store_(store), slots_(std::move(slots)), copies_(device.make_stream()) {}

GraphSchedule::~GraphSchedule() {
  if (last_run_) static_cast<void>(attempt([&] { last_run_->wait(); }));
}

void GraphSchedule::fetch(size_t block, Region bytes, Stream& stream) const {
  copy_between(store_.copy_of(block), slots_[block], bytes, stream);
}

const Memory& GraphSchedule::acquire(BlockRun run, Stream& stream) {
  capture_ = stream.capture();
  if (!capture_ && last_run_) stream.wait(*last_run_);
  if (ahead_ && ahead_->capture != capture_) discard();
  if (const uint64_t size = size_of(run.block); size > 0) {
    const uint64_t there = ahead_ && ahead_->block == run.block ? ahead_->bytes : 0;
    discard();
    fetch(run.block, {there, size - there}, stream);
  }
  const Status begun = attempt([&] { fetch_ahead(run, stream); });
  if (!begun.ok()) release(stream);
  begun.check();
  return slots_[run.block];
}

void GraphSchedule::fetch_ahead(BlockRun run, Stream& stream) {
  // Nothing is fetched for the next pass, which may be a replay of another graph.
  size_t next = run.block;
  uint64_t runs = 0;
  do {
    next = run.phase == Phase::kForward ? next + 1 : next - 1;
    if (next >= slots_.size()) return;
    ++runs;
  } while (size_of(next) == 0);
  if (size_of(run.block) > 0 && slots_[next].spans()[0].data == slots_[run.block].spans()[0].data) {
    return;
  }
  if (!ahead_ || ahead_->block != next) ahead_ = {next, capture_};
  const uint64_t left = size_of(next) - ahead_->bytes;
  const Region share{ahead_->bytes, std::min(left, align_up(left / runs, 4 * kKiB))};
  copies_->follow(stream);
  is_forked_ = true;
  fetch(next, share, *copies_);
  ahead_->bytes = share.end();
}

void GraphSchedule::write_back(size_t block, Stream& stream, std::span<const Region> parts) {
  const Region whole{0, size_of(block)};
  for (const Region& part : parts.empty() ? std::span(&whole, 1) : parts) {
    copy_between(slots_[block], store_.copy_of(block), part, stream);
  }
}

void GraphSchedule::release(Stream& stream) {
  if (std::exchange(is_forked_, false)) stream.follow(*copies_);
  if (!capture_) last_run_ = stream.mark();
}

}  // namespace towline
