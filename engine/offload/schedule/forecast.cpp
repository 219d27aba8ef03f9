#include <algorithm>
#include <utility>

#include <towline/engine/offload/schedule/forecast.hpp>

namespace towline {
namespace {

constexpr uint32_t kRepeatsCounted = 256;
/// How many visits with no new block the forecast looks past.
constexpr size_t kHorizon = 16;

uint64_t context(uint32_t before, uint32_t last) { return uint64_t{before} << 32U | last; }

}  // namespace

Forecast::Step Forecast::first_of(Visit visit) {
  return (2 * visit.block + static_cast<size_t>(visit.phase) + 1) * kRepeatsCounted;
}

Visit Forecast::visit_of(Step step) {
  const size_t number = step / kRepeatsCounted - 1;
  return {number / 2, static_cast<Phase>(number % 2)};
}

void Forecast::note(Visit visit) {
  Step step = first_of(visit);
  if (step / kRepeatsCounted == last_ / kRepeatsCounted) {
    step = std::min(last_ + 1, step + kRepeatsCounted - 1);
  }
  followers_[context(before_, last_)] = followers_[context(0, last_)] = step;
  before_ = std::exchange(last_, step);
}

Forecast::Step Forecast::guess(Step before, Step last) const {
  if (last == 0) return first_of({blocks_.front()});
  for (const uint64_t key : {context(before, last), context(0, last)}) {
    if (const auto found = followers_.find(key); found != followers_.end()) return found->second;
  }
  const auto [block, phase] = visit_of(last);
  const size_t position = std::ranges::lower_bound(blocks_, block) - blocks_.begin();
  if (phase == Phase::kForward) return first_of({blocks_[(position + 1) % blocks_.size()]});
  return first_of(position == 0 ? Visit{block} : Visit{blocks_[position - 1], phase});
}

void Forecast::look_ahead(size_t count, std::vector<size_t>& blocks) const {
  blocks.clear();
  Step before = before_;
  Step last = last_;
  bool is_in_next_pass = false;
  for (size_t idle = 0; blocks.size() < count && idle < kHorizon; ++idle) {
    before = std::exchange(last, guess(before, last));
    const size_t block = visit_of(last).block;
    is_in_next_pass |= before == 0 || begins_pass(visit_of(before), visit_of(last));
    if (is_in_next_pass && hidden_.contains(block)) return;
    if (std::ranges::find(blocks, block) != blocks.end()) continue;
    blocks.push_back(block);
    idle = 0;
  }
}

}  // namespace towline
