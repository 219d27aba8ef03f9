// comparing
//
// Times the search for changed bf16 elements beside a bare read of the same two arrays, on every
// core, and prints a table.

#include <algorithm>
#include <cstring>
#include <iomanip>
#include <iostream>
#include <random>

#include <towline/common/error.hpp>
#include <towline/common/parallel.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/layout/changes/change_block.hpp>
#include <towline/storage/layout/changes/change_finder.hpp>

namespace {

using namespace towline;

constexpr uint64_t kArrayBytes = 512 * kMiB;
constexpr uint64_t kPieceBytes = 2 * kMiB;
constexpr int kSamples = 9;

struct ComparedPair {
  std::shared_ptr<Allocation> now = Allocation::create(kArrayBytes);
  std::shared_ptr<Allocation> before = Allocation::create(kArrayBytes);

  /// Makes the arrays equal, but for about `share` of their elements. Returns how many differ.
  uint64_t change(double share, std::mt19937_64& random) const {
    std::memcpy(before->data(), now->data(), kArrayBytes);
    const std::span elements(reinterpret_cast<uint16_t*>(now->data()), kArrayBytes / 2);
    std::geometric_distribution<uint64_t> gap(share);
    uint64_t count = 0;
    for (uint64_t at = gap(random); at < elements.size(); at += 1 + gap(random), ++count) {
      const int step = random() % 5 == 0 ? 7 : 1;
      elements[at] = static_cast<uint16_t>(elements[at] + (random() % 2 == 0 ? step : -step));
    }
    return count;
  }
};

/// Reads both arrays with the widest loads that the processor has. Returns the bits that differ.
#ifdef __x86_64__
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
uint64_t
read_both(const std::byte* now, const std::byte* before) {
  using Line = uint64_t __attribute__((vector_size(64)));
  Line bits{};
  for (uint64_t at = 0; at < kPieceBytes; at += sizeof(Line)) {
    bits |= *reinterpret_cast<const Line*>(now + at) ^ *reinterpret_cast<const Line*>(before + at);
  }
  return bits[0] | bits[1] | bits[2] | bits[3] | bits[4] | bits[5] | bits[6] | bits[7];
}

/// Returns the rate of reading both arrays in GB/s, and checks that `work` counted `expected`.
template <class Work>
double rate_of(const ComparedPair& pair, std::optional<uint64_t> expected, const Work& work) {
  std::atomic<uint64_t> total = 0;
  const auto began = Clock::now();
  for_each_in_parallel<ChangeFinder>(
      kArrayBytes / kPieceBytes, kArrayBytes, [&](ChangeFinder& finder, size_t piece) {
        total += work(finder, Span{pair.now->data() + piece * kPieceBytes, kPieceBytes, pair.now},
                      Span{pair.before->data() + piece * kPieceBytes, kPieceBytes, pair.before});
      });
  const double seconds = to_seconds(Clock::now() - began);
  if (expected ? total != *expected : total == 0)
    throw ChecksumError("the changes were miscounted");
  return 2 * kArrayBytes / seconds / 1e9;
}

uint64_t read_piece(ChangeFinder& /*finder*/, const Span& now, const Span& before) {
  return read_both(now.data, before.data) != 0 ? 1 : 0;
}

uint64_t compare_piece(ChangeFinder& finder, const Span& now, const Span& before) {
  const auto found =
      finder.compare({now.data, now.size}, {before.data, before.size}, 2, UINT64_MAX);
  return found ? found->size() : 0;
}

uint64_t publish_piece(ChangeFinder& finder, const Span& now, const Span& before) {
  const std::span found = finder.update(now, before, 2, UINT64_MAX).value_or(std::span<Change>());
  std::vector<ChangeBlock> blocks;
  encode_changes(found, 2, ChangeValues::kDifferences, blocks);
  return found.size();
}

}  // namespace

int main() try {
  const ComparedPair pair;
  std::memset(pair.now->data(), 0x3c, kArrayBytes);
  std::mt19937_64 random(std::random_device{}());
  std::cout
      << "| Changed | A bare read, GB/s | Comparing | Comparing, updating the copy and encoding |\n"
      << "|---|--:|--:|--:|\n"
      << std::fixed;
  for (const double share : {0.002, 0.01, 0.03}) {
    std::array<std::vector<double>, 3> rates;
    for (int sample = 0; sample < kSamples; ++sample) {
      const uint64_t count = pair.change(share, random);
      rates[0].push_back(rate_of(pair, std::nullopt, read_piece));
      rates[1].push_back(rate_of(pair, count, compare_piece));
      rates[2].push_back(rate_of(pair, count, publish_piece));
    }
    std::cout << "| " << std::setprecision(1) << 100 * share << "% |";
    for (std::vector<double>& taken : rates) {
      std::ranges::sort(taken);
      std::cout << std::setprecision(1) << ' ' << taken[kSamples / 2] << " (" << taken.front()
                << " to " << taken.back() << "), " << std::setprecision(0)
                << 100 * taken[kSamples / 2] / rates[0][kSamples / 2] << "% |";
    }
    std::cout << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "comparing: " << error.what() << '\n';
  return 1;
}
