#pragma once

#include <cstdint>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include <towline/engine/offload/stats/block_run.hpp>

namespace towline {

/// Guesses which blocks run next. One thread at a time.
///
/// After two visits it expects what came after those two the last time, or else after the second
/// alone. So it learns a decoder that loops, a block that is shared or skipped, and the turn from
/// forward to backward. Failing that, it expects the given order, wrapping; or backward, its
/// reverse.
class BlockPredictor {
 public:
  /// The blocks that can be visited, in rising order. There is at least one.
  explicit BlockPredictor(std::vector<size_t> blocks) : blocks_(std::move(blocks)) {}

  void record(BlockRun run);
  /// From now on `block` is out of sight until the pass that visits it has begun.
  void predict_only_within_pass(size_t block) { within_pass_only_.insert(block); }

  /// Sets `blocks` to the next `count` different ones, soonest first; or fewer, if no more are in
  /// sight.
  void look_ahead(size_t count, std::vector<size_t>& blocks) const;

 private:
  /// A visit, and how many like it came straight before. 0 is none.
  using RunKey = uint32_t;

  static RunKey key_of(BlockRun run);
  static BlockRun run_of(RunKey key);
  RunKey predict(RunKey before, RunKey last) const;

  std::vector<size_t> blocks_;
  std::unordered_set<size_t> within_pass_only_;
  /// By the two steps before, of which the first may be none.
  std::unordered_map<uint64_t, RunKey> successors_;
  RunKey before_ = 0;
  RunKey last_ = 0;
};

}  // namespace towline
