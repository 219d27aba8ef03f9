#pragma once

#include <cstdint>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include <towline/engine/offload/stats/visit.hpp>

namespace towline {

/// Guesses which blocks run next. One thread at a time.
///
/// After two visits it expects what came after those two the last time, or else after the second
/// alone. So it learns a decoder that loops, a block that is shared or skipped, and the turn from
/// forward to backward. Failing that, it expects the given order, wrapping; or backward, its
/// reverse.
class Forecast {
 public:
  /// The blocks that can be visited, in rising order. There is at least one.
  explicit Forecast(std::vector<size_t> blocks) : blocks_(std::move(blocks)) {}

  void note(Visit visit);
  /// From now on `block` is out of sight until the pass that visits it has begun.
  void hide_until_its_pass(size_t block) { hidden_.insert(block); }

  /// Sets `blocks` to the next `count` different ones, soonest first; or fewer, if no more are in
  /// sight.
  void look_ahead(size_t count, std::vector<size_t>& blocks) const;

 private:
  /// A visit, and how many like it came straight before. 0 is none.
  using Step = uint32_t;

  static Step first_of(Visit visit);
  static Visit visit_of(Step step);
  Step guess(Step before, Step last) const;

  std::vector<size_t> blocks_;
  std::unordered_set<size_t> hidden_;
  /// By the two steps before, of which the first may be none.
  std::unordered_map<uint64_t, Step> followers_;
  Step before_ = 0;
  Step last_ = 0;
};

}  // namespace towline
