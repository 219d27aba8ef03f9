#include <algorithm>

#include <towline/common/system.hpp>
#include <towline/engine/pool/protocol/change_costs.hpp>

namespace towline::pooling {
namespace {

// These two are cautious figures for one core. `./dev bench deltas` measures both kinds of work.
constexpr uint64_t kScanRate = 4'000'000'000;
constexpr double kSecondsForAChange = 10e-9;

}  // namespace

uint64_t nominal_rate(const Peer& peer) {
  constexpr uint64_t kTenGigabits = 1'250'000'000;
  if (peer.backend() == "shm") return 2 * kTenGigabits;
  uint64_t fastest = 0;
  for (const RailStatus& rail : peer.rails()) {
    if (rail.problem.empty())
      fastest = std::max(fastest, std::min(rail.local_rate, rail.remote_rate));
  }
  return fastest > 0 ? fastest : kTenGigabits;
}

uint64_t measured_rate(uint64_t bytes, Duration time) {
  if (bytes < 8 * kMiB) return 0;
  return static_cast<uint64_t>(static_cast<double>(bytes) / to_seconds(time)) + 1;
}

bool is_worth_comparing(uint64_t rate, bool on_device) {
  // A GPU reads its own memory many times faster than any path to it.
  return on_device || rate < kScanRate * copying_cores();
}

uint64_t most_changes(uint64_t bytes, uint8_t width, uint64_t rate) {
  // A few changes cost nothing beside the request, and spare the reader a second one.
  constexpr uint64_t kAlwaysWorthIt = 32;
  const double code_bytes = 1.0 + width;
  const double handling_bytes = kSecondsForAChange / copying_cores() * static_cast<double>(rate);
  // The codes must also be under half the size of the bytes, since they are held in memory.
  const double each = std::max(code_bytes + handling_bytes, 2 * code_bytes);
  return std::max(kAlwaysWorthIt, static_cast<uint64_t>(static_cast<double>(bytes) / each));
}

}  // namespace towline::pooling
