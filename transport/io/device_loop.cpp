#include <algorithm>
#include <utility>

#include <towline/transport/io/device_loop.hpp>

namespace towline {
namespace {

// A poll comes after an eighth of the time waited so far, within these bounds.
constexpr Duration kSoonestPoll = std::chrono::microseconds(5);
constexpr Duration kLatestPoll = std::chrono::microseconds(200);

/// A copy across the bus is polled no more often than the fastest bus could make it. Each poll
/// takes a core from the threads that fill the ring, whose other slots cover the delay.
Duration soonest_poll_for(uint64_t bytes) {
  constexpr uint64_t kBytesPerNanosecond = 64;
  return std::clamp<Duration>(std::chrono::nanoseconds(bytes / kBytesPerNanosecond), kSoonestPoll,
                              kLatestPoll);
}

}  // namespace

void DeviceLoop::when_reached(Marks marks, OnEnd on_end) {
  watch({std::move(marks), std::move(on_end), kSoonestPoll});
}

std::optional<Marks> DeviceLoop::copy(const Plan& plan, const Memory& source,
                                      const Memory& destination, const Marks& after, OnEnd on_end) {
  CopyQueue& queue = queues_.at(!source.on_device() ? 0 : !destination.on_device() ? 1 : 2);
  const bool crosses_bus = !source.on_device() || !destination.on_device();
  // Listed first, since nothing may fail between queueing the copy and watching for its end.
  PendingMarks& pending = watch({{},
                                 std::move(on_end),
                                 soonest_poll_for(crosses_bus ? plan.nbytes() : 0),
                                 {source, destination}});
  pending.outcome = attempt([&] { pending.marks = queue.copy(plan, source, destination, after); });
  std::optional<Marks> marks;  // This stays empty if there is no memory to copy the marks.
  if (pending.outcome.ok()) static_cast<void>(attempt([&] { marks = pending.marks; }));
  return marks;
}

auto DeviceLoop::watch(PendingMarks pending) -> PendingMarks& {
  last_change_ = Clock::now();
  poll_by(last_change_ + pending.soonest_poll);
  return pending_.emplace_back(std::move(pending));
}

void DeviceLoop::poll_by(Clock::time_point latest) {
  if (next_poll_ <= latest) return;
  timer_.start(latest - Clock::now(), [this] { poll(); });
  next_poll_ = latest;
}

void DeviceLoop::poll() {
  // A stream reaches its marks in order, so those behind an unreached mark need not be polled.
  std::pmr::map<const void*, uint64_t> unreached(reserve());
  const auto is_reached = [&](const std::shared_ptr<const Mark>& mark) {
    uint64_t& first = unreached.try_emplace(mark->order(), UINT64_MAX).first->second;
    if (mark->serial() >= first) return false;
    if (mark->reached()) return true;
    first = mark->serial();
    return false;
  };
  std::list<PendingMarks> ended;
  for (auto next = pending_.begin(); next != pending_.end();) {
    const auto each = next++;
    // After one device has failed, another's copy may still be running.
    std::erase_if(each->marks, [&](const auto& mark) {
      bool over = true;
      if (Status asked = attempt([&] { over = is_reached(mark); }); !asked.ok()) {
        each->outcome = std::move(asked);
      }
      return over;
    });
    if (each->marks.empty()) ended.splice(ended.end(), pending_, each);
  }

  const auto now = Clock::now();
  if (!ended.empty()) last_change_ = now;
  next_poll_ = Clock::time_point::max();
  if (!pending_.empty()) {
    const Duration soonest =
        std::ranges::min_element(pending_, {}, &PendingMarks::soonest_poll)->soonest_poll;
    poll_by(now + std::clamp((now - last_change_) / 8, soonest, kLatestPoll));
  }
  for (; !ended.empty(); ended.pop_front()) {
    ended.front().held = {};
    ended.front().on_end(ended.front().outcome);
  }
}

}  // namespace towline
