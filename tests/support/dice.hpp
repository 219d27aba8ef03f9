#pragma once

#include <algorithm>
#include <numeric>
#include <random>

#include <towline/storage/layout/view.hpp>

namespace towline::test {

/// Draws seeded random numbers, for a fixture that inherits from it.
class Dice {
 protected:
  int64_t below(int64_t bound) { return static_cast<int64_t>(random_() % bound); }

  Dims shuffled(int64_t count) {
    Dims order(count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    return order;
  }

  std::mt19937_64 random_;
};

}  // namespace towline::test
