// These tests cover versions that hold a checkpoint's files and metadata beside its tensors.

#include <towline/common/file.hpp>
#include <towline/engine/pool/client/draft.hpp>
#include <towline/engine/pool/node.hpp>
#include <towline/storage/layout/safetensors.hpp>

#include "support/ranks.hpp"
#include "support/scratch_folder.hpp"

namespace towline::test {
namespace {

class CheckpointVersions : public ::testing::Test {
 protected:
  using Texts = std::map<std::string, std::string>;

  CheckpointVersions() {
    save_safetensors(packed({2'000'000, 0, 7}, 1), folder_.path());
    for (const auto& [name, contents] : files_) folder_.put(name, contents);
  }

  const Texts files_{
      {"config.json", "{}"}, {"merges.txt", ""}, {"vocab.txt", std::string(200'000, 'v')}};
  const ScratchFolder folder_;
  const AgentOptions options_ = options_for("shm");
};

TEST_F(CheckpointVersions, ReadersSeeOnlyTheTensorsWhetherItWasServedOrPushed) {
  const Checkpoint checkpoint(folder_.path());
  const PoolNode node(NodeOptions(), options_, {{"m", checkpoint}});
  const Pool pool(node.address(), Agent(options_));
  EXPECT_EQ(pool.publish("m", checkpoint).tensors, 3);
  for (const uint64_t version : {1, 2}) {
    const auto weights = pool.open("m", version);
    EXPECT_EQ(weights->info().tensors, 3);
    EXPECT_EQ(weights->layout().entries(), checkpoint.layout().entries());
    EXPECT_EQ(weights->files(), files_);
    EXPECT_EQ(weights->metadata(), (Texts{{"format", "pt"}}));
    for (const TensorSet& tensors :
         {weights->pull(), weights->map(), weights->fan_out(weights->layout())->pull()}) {
      EXPECT_EQ(tensors.layout().entries().size(), 3);
      EXPECT_TRUE(holds(tensors, 1));
    }
  }
}

TEST_F(CheckpointVersions, OtherFilesDoNotCostANewPlan) {
  const PoolNode node(options_);
  const Pool pool(node.address(), options_);
  pool.publish("m", Checkpoint(folder_.path()));
  const auto first = pool.open("m");
  folder_.put("config.json", R"({"step": 2})");
  pool.publish("m", Checkpoint(folder_.path()));
  const auto second = pool.open("m");
  pool.publish("m", first->pull());
  const auto bare = pool.open("m");
  EXPECT_EQ(&first->layout(), &second->layout());
  EXPECT_EQ(first->files().at("config.json"), "{}");
  EXPECT_EQ(second->files().at("config.json"), R"({"step": 2})");
  EXPECT_EQ(bare->files(), Texts());
  EXPECT_EQ(bare->metadata(), Texts());
}

TEST_F(CheckpointVersions, NamesFromAVersionAreNotTrusted) {
  const PoolNode node(options_);
  const auto client = pooling::PoolClient::connect(node.address(), Agent(options_));
  const Pool pool(node.address(), options_);
  const ScratchFolder out;
  for (const char* entry : {"\001file/../x_config.json", "\001file/modeling_x.py",
                            "\001file/.x_config.json", "\001stem/../model"}) {
    const Layout layout({{"w", View::contiguous({}, {4})}, {entry, View::contiguous({}, {4}, 4)}});
    pooling::VersionDraft(*client, "m", layout, 1, {}).commit();
    EXPECT_ERROR(pool.open("m")->save(out.path() / "inner"), FormatError, "is not");
    EXPECT_THAT(list_folder(out.path()), ::testing::IsEmpty());
  }
}

}  // namespace
}  // namespace towline::test
