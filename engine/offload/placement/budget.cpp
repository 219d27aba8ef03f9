#include <algorithm>
#include <numeric>
#include <set>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>
#include <towline/engine/offload/placement/budget.hpp>

namespace towline {
namespace {

uint64_t sum(std::span<const uint64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), uint64_t{0});
}

/// What follows from choosing one size for the slots. Any larger block must stay resident.
struct SlotSizeChoice {
  /// The blocks' sizes, with 0 for each block that is too large for a slot.
  std::vector<uint64_t> candidates;
  size_t slots;
  /// The bytes that the model needs when every candidate is streamed.
  uint64_t least;

  SlotSizeChoice(const MemoryNeeds& needs, uint64_t slot_bytes, size_t prefetch)
      : candidates(needs.blocks) {
    std::ranges::replace_if(candidates, [&](uint64_t size) { return size > slot_bytes; }, 0);
    const size_t count = candidates.size() - std::ranges::count(candidates, 0);
    slots = count == 0 ? 0 : std::min(prefetch, count - 1) + 1;
    least = needs.fixed + sum(needs.blocks) - sum(candidates) +
            (slots + needs.scratch_slots) * slot_bytes;
  }

  /// Returns a plan that keeps as many candidates resident as `spare` bytes hold.
  MemoryPlan plan(uint64_t spare) const {
    MemoryPlan chosen{choose_evenly(candidates, spare)};
    for (size_t block = 0; block < candidates.size(); ++block) {
      chosen.streamed[block] = candidates[block] != 0 && !chosen.streamed[block];
    }
    chosen.slots = std::min<size_t>(slots, std::ranges::count(chosen.streamed, true));
    return chosen;
  }
};

std::vector<SlotSizeChoice> all_slot_sizes(const MemoryNeeds& needs, size_t prefetch) {
  std::set<uint64_t> sizes(needs.blocks.begin(), needs.blocks.end());
  sizes.insert(0);
  std::vector<SlotSizeChoice> choices;
  choices.reserve(sizes.size());
  for (const uint64_t size : sizes) choices.emplace_back(needs, size, prefetch);
  return choices;
}

/// Returns the plan that streams the fewest bytes, if any plan fits the budget.
std::optional<MemoryPlan> best_plan(const MemoryNeeds& needs, uint64_t budget, size_t prefetch) {
  std::optional<MemoryPlan> best;
  uint64_t fewest = UINT64_MAX;
  for (const SlotSizeChoice& choice : all_slot_sizes(needs, prefetch)) {
    if (choice.least > budget) continue;
    MemoryPlan plan = choice.plan(budget - choice.least);
    uint64_t moved = 0;
    for (size_t block = 0; block < needs.blocks.size(); ++block) {
      if (plan.streamed[block]) moved += needs.blocks[block];
    }
    if (moved >= fewest) continue;
    fewest = moved;
    best = std::move(plan);
  }
  return best;
}

}  // namespace

MemoryPlan plan_memory(const MemoryNeeds& needs, std::optional<uint64_t> budget,
                       std::optional<size_t> prefetch) {
  const uint64_t largest = needs.blocks.empty() ? 0 : std::ranges::max(needs.blocks);
  if (!budget) return SlotSizeChoice(needs, largest, prefetch.value_or(1)).plan(0);

  const size_t fewest = prefetch.value_or(0);
  const std::vector<SlotSizeChoice> tightest = all_slot_sizes(needs, fewest);
  check_budget("budget", *budget, std::ranges::min(tightest, {}, &SlotSizeChoice::least).least);
  constexpr uint64_t kRoomyBlocks = 6;
  const bool roomy = *budget - needs.fixed >= kRoomyBlocks * largest;
  for (size_t ahead = prefetch.value_or(roomy ? 2 : 1);; --ahead) {
    if (auto plan = best_plan(needs, *budget, ahead)) return std::move(*plan);
  }
}

std::vector<bool> choose_evenly(std::span<const uint64_t> sizes, uint64_t room) {
  const auto total = static_cast<double>(sum(sizes));
  const double share = total == 0 ? 0 : static_cast<double>(room) / total;
  std::vector<bool> chosen(sizes.size());
  // Each block adds its share of the room to a credit. A block is chosen when the credit covers
  // half of its size.
  double earned = 0;
  const auto take = [&](size_t index) {
    if (chosen[index] || sizes[index] == 0 || sizes[index] > room) return;
    chosen[index] = true;
    room -= sizes[index];
    earned -= static_cast<double>(sizes[index]);
  };
  for (size_t index = 0; index < sizes.size(); ++index) {
    const auto size = static_cast<double>(sizes[index]);
    earned += share * size;
    if (2 * earned > size) take(index);
  }
  for (size_t index = 0; index < sizes.size(); ++index) take(index);
  return chosen;
}

void check_budget(const char* what, uint64_t budget, uint64_t least) {
  if (budget >= least) return;
  throw InvalidArgumentError("a ", what, " of ", format_bytes(budget),
                             " is too small: the minimum is ", format_bytes(least), " (", least,
                             " bytes)");
}

}  // namespace towline
