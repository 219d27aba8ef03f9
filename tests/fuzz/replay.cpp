// Runs a target without libFuzzer: on its seeds, and on the same damaged copies of them each time.

#include <random>

#include "fuzz/target.hpp"

int main() {
  std::mt19937 random(1);
  for (const std::string& seed : towline::fuzz::seeds()) {
    towline::fuzz::exercise(seed);
    for (int round = 0; round < 300; ++round) {
      std::string input = seed;
      for (int change = 0; change <= round % 3; ++change) {
        input[random() % input.size()] = static_cast<char>(random());
      }
      if (round % 10 == 0) input.resize(random() % input.size());
      towline::fuzz::exercise(input);
    }
  }
}
