#pragma once

#include <cstdint>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include <towline/engine/offload/stats/block_run.hpp>

namespace towline {

/// Predicts which blocks run next, so that they can be prefetched. SlotRing owns the predictor, and
/// calls it on whichever thread holds the streamer's lock.
///
/// It predicts the run that followed the last two runs the last time, or else the run that followed
/// the last one alone. So it learns a decoder that loops, a block that is shared or skipped, and
/// the turn from forward to backward. With no such history, it predicts the next block in the given
/// order and wraps around, or the previous block in a backward pass.
class BlockPredictor {
 public:
  /// `blocks` lists the blocks that can run, in rising order. There must be at least one.
  explicit BlockPredictor(std::vector<size_t> blocks) : blocks_(std::move(blocks)) {}

  /// Learns that `run` is the run that came next.
  void record(BlockRun run);
  /// From now on, `look_ahead` stops short of `block` until the pass that runs it has begun.
  void predict_only_within_pass(size_t block) { within_pass_only_.insert(block); }

  /// Sets `blocks` to the next `count` different blocks, soonest first. It gives fewer if no more
  /// can be predicted.
  void look_ahead(size_t count, std::vector<size_t>& blocks) const;

 private:
  /// Encodes a run, together with how many equal runs came straight before it. 0 means no run.
  using RunKey = uint32_t;

  static RunKey key_of(BlockRun run);
  static BlockRun run_of(RunKey key);
  RunKey predict(RunKey before, RunKey last) const;

  std::vector<size_t> blocks_;
  std::unordered_set<size_t> within_pass_only_;
  /// Maps the last two runs to the run that followed them last time. With 0 in place of the earlier
  /// run, it maps the last run alone.
  std::unordered_map<uint64_t, RunKey> successors_;
  RunKey before_ = 0;
  RunKey last_ = 0;
};

}  // namespace towline
