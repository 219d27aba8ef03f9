#include <algorithm>
#include <utility>

#include <towline/engine/offload/schedule/block_predictor.hpp>

namespace towline {
namespace {

constexpr uint32_t kRepeatsCounted = 256;
/// The predictor gives up after this many predicted runs in a row that bring no new block.
constexpr size_t kHorizon = 16;

uint64_t pair_key(uint32_t before, uint32_t last) { return uint64_t{before} << 32U | last; }

}  // namespace

BlockPredictor::RunKey BlockPredictor::key_of(BlockRun run) {
  return (2 * run.block + static_cast<size_t>(run.phase) + 1) * kRepeatsCounted;
}

BlockRun BlockPredictor::run_of(RunKey key) {
  const size_t number = key / kRepeatsCounted - 1;
  return {number / 2, static_cast<Phase>(number % 2)};
}

void BlockPredictor::record(BlockRun run) {
  RunKey key = key_of(run);
  if (key / kRepeatsCounted == last_ / kRepeatsCounted) {
    key = std::min(last_ + 1, key + kRepeatsCounted - 1);
  }
  successors_[pair_key(before_, last_)] = successors_[pair_key(0, last_)] = key;
  before_ = std::exchange(last_, key);
}

BlockPredictor::RunKey BlockPredictor::predict(RunKey before, RunKey last) const {
  if (last == 0) return key_of({blocks_.front()});
  for (const uint64_t history : {pair_key(before, last), pair_key(0, last)}) {
    if (const auto found = successors_.find(history); found != successors_.end())
      return found->second;
  }
  const auto [block, phase] = run_of(last);
  const size_t position = std::ranges::lower_bound(blocks_, block) - blocks_.begin();
  if (phase == Phase::kForward) return key_of({blocks_[(position + 1) % blocks_.size()]});
  return key_of(position == 0 ? BlockRun{block} : BlockRun{blocks_[position - 1], phase});
}

void BlockPredictor::look_ahead(size_t count, std::vector<size_t>& blocks) const {
  blocks.clear();
  RunKey before = before_;
  RunKey last = last_;
  bool is_in_next_pass = false;
  for (size_t idle = 0; blocks.size() < count && idle < kHorizon; ++idle) {
    before = std::exchange(last, predict(before, last));
    const size_t block = run_of(last).block;
    is_in_next_pass |= before == 0 || begins_pass(run_of(before), run_of(last));
    if (is_in_next_pass && within_pass_only_.contains(block)) return;
    if (std::ranges::find(blocks, block) != blocks.end()) continue;
    blocks.push_back(block);
    idle = 0;
  }
}

}  // namespace towline
