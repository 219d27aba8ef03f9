#include <array>
#include <optional>
#include <utility>

#include <towline/common/error.hpp>
#include <towline/storage/layout/chunk.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/storage/layout/copy_queue.hpp>
#include <towline/storage/layout/transpose.hpp>
#include <towline/storage/memory/pinned_ring.hpp>

namespace towline {
namespace {

/// Brings a plan's source through a ring, one chunk ahead of whatever empties it.
/// `empty` returns the end of any work that it leaves running.
bool pass_through_ring(const Plan& plan, const Memory& source, const Memory& ring,
                       const std::atomic<bool>& cancelled,
                       const std::function<Marks(const Chunk&)>& empty) {
  constexpr uint64_t kSlots = kRingBytes / kChunkBytes;
  std::array<Marks, kSlots> busy;
  Plan::Cursor cursor(plan);
  CopyQueue filler;
  Status outcome = attempt([&] {
    std::optional<Chunk> ahead;
    for (uint64_t index = 0; ahead || (!cursor.done() && !cancelled); ++index) {
      const std::optional<Chunk> behind = std::exchange(ahead, std::nullopt);
      if (!cursor.done() && !cancelled) {
        Marks& slot = busy.at(index % kSlots);
        await(slot);
        ahead.emplace(cursor, Region{index % kSlots * kChunkBytes, kChunkBytes});
        slot = filler.copy(ahead->gather, source, ring);
      }
      if (behind) {
        Marks& slot = busy.at((index - 1) % kSlots);
        await(slot);
        slot = empty(*behind);
      }
    }
  });
  for (const Marks& slot : busy) {
    if (Status drained = attempt([&] { await(slot); }); outcome.ok()) outcome = std::move(drained);
  }
  outcome.check();
  return cursor.done();
}

bool copy_on_host(const Plan& plan, const Memory& source, const Memory& destination,
                  const std::atomic<bool>& cancelled) {
  constexpr uint64_t kBetweenChecks = 16 * kMiB;
  const auto [copies, rest] = find_strided_copies(plan, &StridedCopy::is_fine_grained);
  std::vector<StridedCopy> tiles;
  for (const StridedCopy& copy : copies) copy.add_tiles(Plan::Side::kSource, kBetweenChecks, tiles);
  for (const StridedCopy& tile : tiles) {
    if (cancelled) return false;
    copy_strided(tile, source, destination);
  }
  Plan::Cursor cursor(copies.empty() ? plan : rest);
  while (!cursor.done() && !cancelled) copy_pieces(cursor, source, destination, kBetweenChecks);
  return cursor.done();
}

}  // namespace

bool copy_now(const Plan& plan, const Memory& source, const Memory& destination,
              const std::atomic<bool>& cancelled) {
  if (!source.on_device() && !destination.on_device()) {
    return copy_on_host(plan, source, destination, cancelled);
  }
  CopyQueue queue;
  if (CopyQueue::is_direct(source, destination)) {
    await(queue.copy(plan, source, destination));
    return true;
  }
  const Memory ring = borrow_ring(*(source.on_device() ? source : destination).devices().front());
  const Plan ordered =
      in_order_of(source.on_device() ? Plan::Side::kDestination : Plan::Side::kSource, plan);
  return pass_through_ring(ordered, source, ring, cancelled, [&](const Chunk& chunk) {
    return queue.copy(chunk.scatter, ring, destination);
  });
}

void read_on_host(const Memory& memory, std::span<const Region> regions,
                  const std::function<void(std::span<const std::byte>)>& visit) {
  if (!memory.on_device()) {
    Memory::Locator locator(memory);
    for (const Region& region : regions) locator.each_part(region, visit);
    return;
  }
  Plan plan;
  for (const Region& region : regions) plan.add({region.start, plan.nbytes(), region.size});
  const Memory ring = borrow_ring(*memory.devices().front());
  pass_through_ring(plan, memory, ring, false, [&](const Chunk& chunk) {
    Memory::Locator(ring).each_part(chunk.bytes, visit);
    return Marks();
  });
}

}  // namespace towline
