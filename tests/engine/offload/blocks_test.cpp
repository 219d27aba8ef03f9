#include <towline/engine/model/block_index.hpp>
#include <towline/engine/offload/blocks.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

using ::testing::ElementsAre;

TEST(FindBlocks, TakesTheOutermostRepeatsOfEveryStack) {
  const std::vector<ModuleInfo> modules{
      {"embed", "Embedding"},        {"encoder.0", "Block"}, {"encoder.0.mlp.0", "Linear"},
      {"encoder.0.mlp.2", "Linear"}, {"encoder.1", "Block"}, {"decoder.0", "Block"},
      {"decoder.1", "Block"},        {"fc1", "Linear"},      {"fc2", "Linear"}};
  EXPECT_THAT(find_blocks(modules),
              ElementsAre("encoder.0", "encoder.1", "decoder.0", "decoder.1"));
}

TEST(FindBlocks, LooksInsideANumberedModuleThatIsNotRepeated) {
  const std::vector<ModuleInfo> modules{
      {"0", "Embedding"}, {"1", "Sequential"}, {"1.0", "Block"}, {"1.1", "Block"}, {"2", "Linear"}};
  EXPECT_THAT(find_blocks(modules), ElementsAre("1.0", "1.1"));
}

TEST(FindBlocks, TakesTheLoneAndUnlikeMembersOfAList) {
  const std::vector<ModuleInfo> modules{
      {"layers.0", "Mamba"},          {"layers.1", "Attention"},     {"layers.1.experts.0", "Mlp"},
      {"layers.1.experts.1", "Mlp"},  {"layers.2", "Mamba"},         {"shared.0", "Block"},
      {"head", "Sequential"},         {"head.0", "Linear"},          {"stages.0", "Stage"},
      {"stages.0.blocks.0", "Block"}, {"stages.0.blocks.1", "Block"}};
  EXPECT_THAT(find_blocks(modules), ElementsAre("layers.0", "layers.1", "layers.2", "shared.0",
                                                "stages.0.blocks.0", "stages.0.blocks.1"));
  const std::vector<ModuleInfo> unrepeated{{"0", "Conv"}, {"1", "Linear"}, {"norm", "Norm"}};
  EXPECT_THAT(find_blocks(unrepeated), ElementsAre("0", "1"));
}

TEST(BlockIndex, MatchesWholePathComponents) {
  const BlockIndex index({"h.1", "h.10"});
  EXPECT_EQ(index.block_of("h.10.mlp.weight"), 1);
  EXPECT_EQ(index.block_of("h.11.weight"), std::nullopt);
  EXPECT_ERROR(BlockIndex({"h.1", "h.1.mlp"}), InvalidArgumentError, "'h.1.mlp' lies inside 'h.1'");
  EXPECT_ERROR(BlockIndex({"h.1", "h.1"}), InvalidArgumentError, "listed twice");
}

}  // namespace
}  // namespace towline::test
