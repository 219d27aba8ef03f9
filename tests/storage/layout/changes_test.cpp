#include <cstring>
#include <random>

#include <towline/common/codec.hpp>
#include <towline/storage/layout/changes/change_adder.hpp>
#include <towline/storage/layout/changes/change_finder.hpp>

#include "support/device_test.hpp"
#include "support/hex.hpp"

namespace towline::test {
namespace {

std::vector<std::byte> bytes_of(const TensorSet& tensors) {
  const TensorSet readable = on_host(tensors);
  const std::span bytes = readable.bytes("t0");
  return {bytes.begin(), bytes.end()};
}

TensorSet tensor_with(const std::vector<std::byte>& bytes) {
  const TensorSet made = shaped({std::ssize(bytes)});
  const TensorSet source = TensorSet::allocate(made.shared_layout());
  std::ranges::copy(bytes, source.bytes("t0").begin());
  source.copy_to(made);
  return made;
}

/// Returns the tensor's bytes from `start` on.
Span span_from(const TensorSet& tensor, uint64_t start) {
  const Span& whole = tensor.memory().spans()[0];
  return {whole.data + start, tensor.layout().nbytes() - start, whole.owner};
}

class FoundChanges : public DeviceTest {};
INSTANTIATE_TEST_SUITE_P(, FoundChanges, ::testing::Values("", "simulated", "standin", "cuda"),
                         [](const auto& instance) {
                           return instance.param.empty() ? "host" : instance.param;
                         });

TEST_P(FoundChanges, AddedToTheOldBytesTheyGiveTheNew) {
  std::mt19937_64 random(1);
  ChangeFinder finder;
  for (const uint8_t width : {1, 2, 4, 8}) {
    for (const uint64_t one_in : {1, 3, 100, 1'000'000}) {
      // The arrays start off a vector's boundary, and end in the middle of a line and of a tile.
      const uint64_t start = one_in == 3 ? width : 0;
      const std::vector<std::byte> old_bytes = bytes_of(shaped({9'000 + 8 * 5}, 1));
      std::vector<std::byte> new_bytes = old_bytes;
      std::vector<uint64_t> expected;
      for (uint64_t at = start; at < new_bytes.size(); at += width) {
        if (random() % one_in != 0) continue;
        new_bytes[at + random() % width] ^= static_cast<std::byte>(1U << random() % 8);
        expected.push_back(at - start);
      }
      const TensorSet now = tensor_with(new_bytes);
      const TensorSet copy = tensor_with(old_bytes);
      const auto found =
          finder.update(span_from(now, start), span_from(copy, start), width, expected.size());
      ASSERT_TRUE(found);
      std::vector<uint64_t> offsets;
      for (const Change& change : found.value_or(std::span<Change>()))
        offsets.push_back(change.offset);
      EXPECT_EQ(offsets, expected);
      EXPECT_EQ(bytes_of(copy), new_bytes);

      std::vector<ChangeBlock> blocks;
      encode_changes(found.value_or(std::span<Change>()), width, ChangeValues::kDifferences,
                     blocks);
      const TensorSet reader = tensor_with(old_bytes);
      for (const ChangeBlock& block : blocks)
        ChangeAdder().add(block, Memory({span_from(reader, start)}));
      EXPECT_EQ(bytes_of(reader), new_bytes) << "width " << int{width} << ", one in " << one_in;
    }
  }
}

TEST_P(FoundChanges, TooManyAreNotListedButTheCopyIsStillUpdated) {
  // On the host, the larger pair is only sampled.
  for (const int64_t size : {100'000, 1'000'000}) {
    const TensorSet now = shaped({size}, 1);
    const TensorSet copy = shaped({size}, 2);
    EXPECT_FALSE(ChangeFinder().update(span_from(now, 0), span_from(copy, 0), 2, 1000));
    EXPECT_TRUE(holds(copy, 1));
  }
}

TEST_P(FoundChanges, AColumnThatChangedIsNotTakenForTheWholeMatrix) {
  constexpr uint64_t kRowBytes = 4 * kKiB;
  std::vector<std::byte> bytes(256 * kRowBytes);
  const TensorSet copy = tensor_with(bytes);
  for (uint64_t at = 0; at < bytes.size(); at += kRowBytes) bytes[at] = std::byte{1};
  const TensorSet now = tensor_with(bytes);
  ChangeFinder finder;
  const auto found = finder.update(span_from(now, 0), span_from(copy, 0), 2, 1000);
  EXPECT_EQ(found.value_or(std::span<Change>()).size(), 256);
}

TEST(ChangeBlocks, HaveTheseBytes) {
  std::vector<ChangeBlock> blocks;
  encode_changes(std::vector<Change>{{10, 1}, {14, 0xffff}, {216, 0xfffd}, {4, 1}}, 2,
                 ChangeValues::kDifferences, blocks);
  ASSERT_EQ(blocks.size(), 2);
  expect_encoding(blocks[0],
                  "0a00000000000000 d000000000000000 02 00 0300000000000000"
                  "0500000000000000 00 04 ae02 05");
  EXPECT_EQ(encode(blocks[0]).size(), blocks[0].wire_size());
  blocks.clear();
  encode_changes(std::vector<Change>{{0, 0x1234}, {6, 0x8000}}, 2, ChangeValues::kNewBits, blocks);
  EXPECT_EQ(blocks.at(0).codes, from_hex("00 3412 02 0080"));
}

TEST(ChangeBlocks, OneThatIsDamagedOrOutOfPlaceChangesNothing) {
  const TensorSet memory = shaped({64}, 1);
  const ChangeBlock sound{{8, 8}, 2, ChangeValues::kDifferences, 2, from_hex("00 06")};
  const auto refuses = [&](const std::function<void(ChangeBlock&)>& damage) {
    ChangeBlock block = sound;
    damage(block);
    return attempt([&] { ChangeAdder().add(block, memory.memory()); }).code() == Code::kFormat;
  };
  EXPECT_TRUE(refuses([](ChangeBlock& block) { block.region.start = 60; }));
  EXPECT_TRUE(refuses([](ChangeBlock& block) { block.region.size = 7; }));
  EXPECT_TRUE(refuses([](ChangeBlock& block) { block.width = 3; }));
  EXPECT_TRUE(refuses([](ChangeBlock& block) { block.count = 1; }));
  EXPECT_TRUE(refuses([](ChangeBlock& block) { block.count = UINT64_MAX; }));
  EXPECT_TRUE(refuses([](ChangeBlock& block) { block.codes[1] = '\x82'; }));
  EXPECT_TRUE(holds(memory, 1));
  EXPECT_FALSE(refuses([](ChangeBlock& /*block*/) {}));
  EXPECT_FALSE(holds(memory, 1));
}

TEST(ChangeBlocks, MoveWithTheirColumnsUnlessARunCutsAnElement) {
  const std::vector<Change> changes{{0, 1}, {6, 2}, {14, 3}, {16, 4}, {44, 5}, {54, 6}};
  std::vector<Change> moved;
  EXPECT_TRUE(move_changes(changes, 2, std::vector<towline::Run>{{4, 100, 4, 5, 10, 4}}, moved));
  EXPECT_EQ(moved, (std::vector<Change>{{102, 2}, {104, 3}, {106, 4}, {116, 5}}));
  EXPECT_FALSE(move_changes(changes, 2, std::vector<towline::Run>{{7, 0, 4}}, moved));
  EXPECT_FALSE(move_changes(changes, 2, std::vector<towline::Run>{{2, 0, 5}}, moved));
}

}  // namespace
}  // namespace towline::test
