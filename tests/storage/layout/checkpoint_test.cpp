// These tests cover reading a checkpoint by plan, and the names of its files.

#include <fstream>

#include <towline/common/file.hpp>
#include <towline/storage/layout/checkpoint.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/storage/layout/files/carried_files.hpp>
#include <towline/storage/layout/files/checkpoint_names.hpp>
#include <towline/storage/layout/planner.hpp>
#include <towline/storage/layout/safetensors.hpp>

#include "support/patterns.hpp"
#include "support/scratch_folder.hpp"

namespace towline::test {
namespace {

class CheckpointReads : public ::testing::Test {
 protected:
  static TensorSet read_all(const Checkpoint& checkpoint) {
    TensorSet into = TensorSet::allocate(Layout(checkpoint.layout().entries()));
    checkpoint.read(plan_copy(checkpoint.layout(), into.layout()), into.memory());
    return into;
  }

  static uint64_t reads_so_far() {
    std::ifstream counts("/proc/thread-self/io");
    uint64_t count = 0;
    for (std::string key; counts >> key >> count && key != "syscr:";) continue;
    return count;
  }

  const ScratchFolder folder_;
  const std::filesystem::path file_ = folder_.path() / "model.safetensors";
};

TEST_F(CheckpointReads, ShardsShareOneOffsetSpaceWhosePaddingIsZeros) {
  save_safetensors(packed({1000, 0, 70'000, 3}, 1), folder_.path(), 2000);
  const Checkpoint checkpoint(folder_.path());
  const TensorSet into = TensorSet::allocate(Layout(checkpoint.layout().entries()));
  const std::span bytes(into.memory().spans()[0].data, into.memory().size());
  std::ranges::fill(bytes, std::byte{9});
  Plan plan;
  plan.add({0, 0, bytes.size()});
  Progress progress;
  checkpoint.read(plan, into.memory(), false, &progress);
  EXPECT_TRUE(holds(into, 1));
  EXPECT_EQ(std::ranges::count(bytes.subspan(1000, 24), std::byte{}), 24);
  EXPECT_EQ(progress.done, bytes.size());
  EXPECT_EQ(progress.total, bytes.size());

  EXPECT_ERROR(checkpoint.read(plan, into.memory(), true), CancelledError, "cancelled");
  plan.add({bytes.size(), 0, 1});
  EXPECT_ERROR(checkpoint.read(plan, into.memory()), InvalidArgumentError, "past the end");
}

TEST_F(CheckpointReads, ATransposeTakesFewReads) {
  const TensorSet saved = shaped({700, 900}, 1, "float32");
  save_safetensors(saved, file_);
  const Checkpoint checkpoint(file_);
  View columns = saved.layout().entries()[0].view;
  columns.strides = {1, 700};
  const TensorSet into = TensorSet::allocate(Layout({{"t0", columns}}));
  const TensorSet expected = TensorSet::allocate(into.shared_layout());
  saved.copy_to(expected);
  const Plan plan = plan_copy(checkpoint.layout(), into.layout());
  const uint64_t before = reads_so_far();
  checkpoint.read(plan, into.memory());
  EXPECT_LT(reads_so_far() - before, 10);
  EXPECT_TRUE(std::ranges::equal(into.bytes("t0"), expected.bytes("t0")));
}

TEST_F(CheckpointReads, AFileThatIsReplacedIsStillReadAndOneThatIsRewrittenIsNot) {
  save_safetensors(packed({100'000}, 1), file_);
  const Checkpoint replaced(file_);
  save_safetensors(packed({100'000}, 2), file_);
  EXPECT_TRUE(holds(read_all(replaced), 1));

  folder_.put("config.json", "{}");
  for (const auto& file : {file_, folder_.path() / "config.json"}) {
    std::filesystem::last_write_time(file, std::filesystem::last_write_time(file) - 1h);
  }
  const Checkpoint rewritten(file_);
  std::fstream(file_).seekp(50'000) << "other bytes";
  folder_.put("config.json", "[]");
  EXPECT_ERROR(read_all(rewritten), FormatError, "model.safetensors' was changed");
  EXPECT_ERROR(rewritten.files(), FormatError, "config.json' was changed");
}

TEST(CheckpointNames, EverySpellingOfShardsAndVariantsIsUnderstood) {
  using Kind = WeightsFileKind;
  for (const auto& [name, variant, kind] : std::vector<std::tuple<std::string, std::string, Kind>>{
           {"model.safetensors", "", Kind::kSingle},
           {"model.fp16.safetensors", "fp16", Kind::kSingle},
           {"model-00001-of-000163.safetensors", "", Kind::kShard},
           {"model.safetensors-00001-of-00002.safetensors", "", Kind::kShard},
           {"model.fp16-00001-of-00002.safetensors", "fp16", Kind::kShard},
           {"model-00001-of-00002.fp16.safetensors", "fp16", Kind::kShard},
           {"model.safetensors.index.json", "", Kind::kIndex},
           {"model.safetensors.index.fp16.json", "fp16", Kind::kIndex},
           {"model.safetensors.fp16.index.json", "fp16", Kind::kIndex}}) {
    const WeightsName parsed = WeightsName::parse(name).value_or(WeightsName());
    EXPECT_EQ(std::tie(parsed.stem, parsed.variant, parsed.kind, parsed.safetensors),
              std::tuple("model", variant, kind, true))
        << name;
  }
  for (const char* name : {"model.safetensors.bak", "._model.safetensors", "model", "index.json",
                           "-of-", "config.json", ""}) {
    EXPECT_FALSE(WeightsName::parse(name)) << name;
  }
}

TEST(CheckpointNames, NoCarriedNameIsCodeOrHiddenOrLeavesItsFolder) {
  for (const std::string name :
       {"../config.json", "/config.json", "a/../../x_config.json", "1_a/../config.json",
        "additional_chat_templates/../../a.jinja", "..\\x_config.json", ".x_config.json", "",
        "modeling_x.py", "tokenizer.model.py", "training_args.bin", "trainer_state.json",
        "model.safetensors", "model.safetensors.index.json", "a\n_config.json"}) {
    EXPECT_FALSE(is_carried_name(name)) << name;
  }
  EXPECT_FALSE(is_carried_name(text("config.json", '\0', ".py")));
}

TEST(PartFiles, OnlyThoseOfNoLivingWriterAreRemoved) {
  const ScratchFolder folder;
  OutputFile living(folder.path() / "a");
  living.write("whole");
  living.close();
  for (const char* name : {".towline-1f.part", ".towline-1f.1.part", ".towline-2e.7.part",
                           ".towline-notes.part", "b.part"}) {
    folder.put(name, "left");
  }
  remove_abandoned_parts(folder.path());
  living.commit();
  EXPECT_EQ(InputFile(folder.path() / "a").read(0, 5), "whole");
  std::vector<std::string> names = list_folder(folder.path());
  EXPECT_THAT(names, ::testing::IsSupersetOf({".towline-notes.part", "a", "b.part"}));
  EXPECT_EQ(names.size(), 4) << "those three, and the living writer's lock";
}

}  // namespace
}  // namespace towline::test
