// work_requests READS
//
// Reads 8,192 scattered pages of 16 KiB over verbs that many times, planning each read anew, and
// prints how many work requests that took. It is for counting instructions on the null device.

#include <algorithm>
#include <iostream>
#include <numeric>
#include <random>

#include <towline/transport/agent.hpp>

int main(int count, char** words) try {
  using namespace towline;
  if (count != 2) throw InvalidArgumentError("usage: work_requests READS");
  constexpr int64_t kPages = 32'768;
  const auto cache = [] {
    return TensorSet::allocate(Layout({{"cache", View::contiguous({}, {kPages, 16 * kKiB})}}));
  };
  const auto quarter = [](uint64_t seed) {
    Dims rows(kPages);
    std::iota(rows.begin(), rows.end(), 0);
    std::ranges::shuffle(rows, std::mt19937_64(seed));
    rows.resize(kPages / 4);
    return rows;
  };

  const Agent agent({.backend = "verbs"});
  const Grant grant = agent.expose("w", cache());
  const Peer peer = agent.connect(agent.address());
  const TensorSet local = cache();
  const TransferOptions pages{quarter(1), quarter(2)};
  for (int reads = std::stoi(words[1]); reads > 0; --reads) peer.read("w", local, pages).wait();
  std::cout << agent.stats().work_requests << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "work_requests: " << error.what() << '\n';
  return 1;
}
