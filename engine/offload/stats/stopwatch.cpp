#include <algorithm>
#include <utility>

#include <towline/engine/offload/stats/stopwatch.hpp>

namespace towline {

Moment Moment::now(Stream* stream) {
  if (stream == nullptr) return {Clock::now()};
  return {Clock::now(), Event::record(*stream)};
}

Clock::time_point Moment::time() const {
  return on_device ? on_device->ended_at().value_or(on_host) : on_host;
}

void Stopwatch::add(Lap&& lap) {
  if (!lap.ended.on_device) {
    count(lap);
    return;
  }
  uncounted_.push_back(std::move(lap));
  timeline();
}

const Timeline& Stopwatch::timeline() {
  const auto is_over = [](const Lap& lap) {
    return lap.ended.has_come() && (!lap.fetch || lap.fetch->arrival.done());
  };
  for (; !uncounted_.empty() && is_over(uncounted_.front()); uncounted_.pop_front()) {
    count(uncounted_.front());
  }
  return timeline_;
}

void Stopwatch::count(const Lap& lap) {
  using enum Timeline::Activity;
  const size_t block = lap.visit.block;
  Clock::time_point started = lap.granted;
  if (const std::optional<Fetch>& fetch = lap.fetch) {
    const auto opened = fetch->gate ? fetch->gate->ended_at() : std::nullopt;
    const auto began = std::max({fetch->queued, opened.value_or(fetch->queued), last_arrival_});
    last_arrival_ = std::max(began, fetch->arrival.ended_at().value_or(began));
    timeline_.add({kTransfer, block, began, last_arrival_, lap.bytes});
    started = std::max(started, last_arrival_);
  }

  // A device's times are learnt by polling, and so may come slightly out of order.
  last_end_ = std::max(last_end_, lap.asked.time());
  const auto until = [&](Clock::time_point end, Timeline::Activity activity, uint64_t size = 0) {
    const auto begin = std::exchange(last_end_, std::max(last_end_, end));
    timeline_.add({activity, block, begin, last_end_, size});
  };
  if (lap.worked) until(lap.worked->time(), kDeferred);
  if (started > last_end_) until(started, kStall);
  until(lap.written_from.value_or(lap.ended).time(),
        lap.visit.phase == Phase::kForward ? kForward : kBackward);
  if (lap.written_from) until(lap.ended.time(), kWriteBack, lap.bytes_written);
  if (lap.resumed > last_end_) until(lap.resumed, kStall);
}

}  // namespace towline
