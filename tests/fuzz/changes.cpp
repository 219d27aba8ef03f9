// This fuzzes blocks of changes as they arrive from a peer, and all that is then done with them.

#include <algorithm>

#include <towline/common/codec.hpp>
#include <towline/storage/layout/changes/change_adder.hpp>
#include <towline/storage/layout/plan.hpp>

#include "fuzz/target.hpp"

namespace towline::fuzz {
namespace {

constexpr uint64_t kMemoryBytes = 4096;

struct FuzzedChanges {
  ChangeBlock block;
  Trailing<Run> runs;
};

/// Returns zeros with these changes added. The memory is on the heap, so that ASan guards its ends.
std::vector<std::byte> added_to_zeros(std::span<const ChangeBlock> blocks) {
  std::vector<std::byte> bytes(kMemoryBytes);
  const Memory memory(std::make_shared<Allocation>(bytes.data(), bytes.size(), nullptr));
  for (const ChangeBlock& block : blocks) ChangeAdder().add(block, memory);
  return bytes;
}

}  // namespace

void exercise(std::string_view input) {
  FuzzedChanges given;
  std::vector<Change> changes;
  const bool is_sound = accepts([&] {
    given = decode<FuzzedChanges>(input);
    decode_changes(given.block, kMemoryBytes, changes);
  });
  const auto& [block, runs] = given;
  if (!is_sound) return;
  require(changes.size() == block.count, "a block has as many changes as it says");
  for (const Change& change : changes) {
    require(block.region.contains({change.offset, block.width}), "a change lies in its block");
  }
  if (block.values != ChangeValues::kDifferences) return;

  std::vector<ChangeBlock> again;
  encode_changes(changes, block.width, block.values, again);
  const std::vector<std::byte> changed = added_to_zeros({&block, 1});
  require(added_to_zeros(again) == changed, "encoding keeps what was decoded");

  // A node moves changes only by runs that fit.
  for (const Run& run : runs) {
    Plan plan;
    plan.add(run);
    const bool is_one_to_one = run.count == 1 || run.destination_stride >= run.size;
    if (plan.runs().empty() || !plan.fits(kMemoryBytes, kMemoryBytes) || !is_one_to_one) continue;
    std::vector<Change> moved;
    if (!move_changes(changes, block.width, plan.runs(), moved)) continue;
    std::vector<std::byte> copied(kMemoryBytes);
    for (uint64_t piece = 0; piece < run.count; ++piece) {
      std::copy_n(&changed[run.source + piece * run.source_stride], run.size,
                  &copied[run.destination + piece * run.destination_stride]);
    }
    again.clear();
    encode_changes(moved, block.width, block.values, again);
    require(added_to_zeros(again) == copied, "moving changes does what copying the bytes does");
  }
}

std::vector<std::string> seeds() {
  std::vector<std::string> made;
  for (const uint8_t width : {1, 2, 4, 8}) {
    for (const ChangeValues values : {ChangeValues::kDifferences, ChangeValues::kNewBits}) {
      std::vector<ChangeBlock> blocks;
      encode_changes(std::vector<Change>{{8, 1}, {16, UINT64_MAX}, {400, 77}, {4000, 1U << 31U}},
                     width, values, blocks);
      made.push_back(encode(FuzzedChanges{blocks[0], {{0, 64, 1024}, {8, 0, 16, 100, 32, 16}}}));
    }
  }
  return made;
}

}  // namespace towline::fuzz
