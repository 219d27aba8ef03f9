#include <numeric>
#include <random>

#include <towline/engine/offload/placement/budget.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

/// Returns "s" for each streamed block and "r" for each resident one, then the number of slots.
std::string spell(const MemoryPlan& plan) {
  std::string spelled;
  for (const bool streamed : plan.streamed) spelled += streamed ? 's' : 'r';
  return text(spelled, ' ', plan.slots);
}

uint64_t bytes_taken(const MemoryNeeds& needs, const MemoryPlan& plan) {
  uint64_t resident = needs.fixed;
  uint64_t slot = 0;
  for (size_t block = 0; block < needs.blocks.size(); ++block) {
    if (plan.streamed[block]) slot = std::max(slot, needs.blocks[block]);
    if (!plan.streamed[block]) resident += needs.blocks[block];
  }
  return resident + (plan.slots + needs.scratch_slots) * slot;
}

TEST(Budget, MoreOfItBuysPrefetchAndThenEvenlySpreadResidentBlocks) {
  const MemoryNeeds needs{std::vector<uint64_t>(12, 100), 50};
  const auto plan = [&](uint64_t budget) { return spell(plan_memory(needs, budget, {})); };
  EXPECT_EQ(plan(150), "ssssssssssss 1");
  EXPECT_EQ(plan(250), "ssssssssssss 2");
  EXPECT_EQ(plan(450), "sssrsssssrss 2");
  EXPECT_EQ(plan(750), "srssrssrssrs 3");
  EXPECT_EQ(plan(1250), "rrrrrrrrrrrr 0");
  EXPECT_EQ(spell(plan_memory(needs, 750, 0)), "srsrsrsrsrsr 1");
  EXPECT_EQ(spell(plan_memory(needs, {}, {})), "ssssssssssss 2");
  EXPECT_EQ(spell(plan_memory(needs, {}, SIZE_MAX)), "ssssssssssss 12");
}

TEST(Budget, AnOutsizeBlockStaysSoThatTheSlotsAreSmall) {
  EXPECT_EQ(spell(plan_memory({{10, 500, 10, 0, 10}}, 520, 1)), "srsrs 2");
}

TEST(Budget, AnyPlanFitsAndTheStatedMinimumIsTheLeastThatDoes) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 500; ++trial) {
    MemoryNeeds needs{std::vector<uint64_t>(1 + random() % 9), 1 + random() % 50, random() % 2};
    for (uint64_t& size : needs.blocks) size = random() % 4 * (1 + random() % 40);
    const auto prefetch = trial % 2 == 0 ? std::optional<size_t>(random() % 4) : std::nullopt;
    const std::string refusal = attempt([&] { plan_memory(needs, 0, prefetch); }).message();
    const uint64_t least = std::stoull(refusal.substr(refusal.rfind('(') + 1));

    EXPECT_ERROR(plan_memory(needs, least - 1, prefetch), InvalidArgumentError, "the minimum is");
    EXPECT_EQ(bytes_taken(needs, plan_memory(needs, least, prefetch)), least);
    const uint64_t budget = least + random() % 400;
    const MemoryPlan plan = plan_memory(needs, budget, prefetch);
    EXPECT_LE(bytes_taken(needs, plan), budget);
    EXPECT_EQ(plan.slots == 0, std::ranges::count(plan.streamed, true) == 0);
  }
}

}  // namespace
}  // namespace towline::test
