#include <algorithm>
#include <utility>

#include <towline/engine/offload/stats/block_timer.hpp>

namespace towline {

StreamTime StreamTime::now(Stream* stream) {
  if (stream == nullptr) return {Clock::now()};
  return {Clock::now(), Event::record(*stream)};
}

Clock::time_point StreamTime::time() const {
  return on_device ? on_device->ended_at().value_or(on_host) : on_host;
}

void BlockTimer::add(RunTimes&& times) {
  if (!times.ended.on_device) return count(times);
  pending_.push_back(std::move(times));
  timeline();
}

const Timeline& BlockTimer::timeline() {
  const auto is_over = [](const RunTimes& times) {
    return times.ended.is_reached() && (!times.fetch || times.fetch->transfer.done());
  };
  for (; !pending_.empty() && is_over(pending_.front()); pending_.pop_front()) {
    count(pending_.front());
  }
  return timeline_;
}

void BlockTimer::count(const RunTimes& times) {
  using enum Timeline::Activity;
  const size_t block = times.run.block;
  Clock::time_point started = times.ready;
  if (const std::optional<BlockFetch>& fetch = times.fetch) {
    const auto opened = fetch->after ? fetch->after->ended_at() : std::nullopt;
    const auto began = std::max({fetch->queued, opened.value_or(fetch->queued), last_arrival_});
    last_arrival_ = std::max(began, fetch->transfer.ended_at().value_or(began));
    timeline_.add({kTransfer, block, began, last_arrival_, times.bytes});
    started = std::max(started, last_arrival_);
  }

  // A device's times are learnt by polling, and so may be slightly out of order.
  last_end_ = std::max(last_end_, times.requested.time());
  const auto until = [&](Clock::time_point end, Timeline::Activity activity, uint64_t size = 0) {
    const auto begin = std::exchange(last_end_, std::max(last_end_, end));
    timeline_.add({activity, block, begin, last_end_, size});
  };
  if (times.idle_work_ended) until(times.idle_work_ended->time(), kDeferred);
  if (started > last_end_) until(started, kStall);
  until(times.write_back_began.value_or(times.ended).time(),
        times.run.phase == Phase::kForward ? kForward : kBackward);
  if (times.write_back_began) until(times.ended.time(), kWriteBack, times.bytes_written);
  if (times.resumed > last_end_) until(times.resumed, kStall);
}

}  // namespace towline
