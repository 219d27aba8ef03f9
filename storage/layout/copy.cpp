#include <utility>

#include <towline/storage/layout/chunk.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/storage/layout/copy_queue.hpp>
#include <towline/storage/layout/ring_pipeline.hpp>
#include <towline/storage/layout/transpose.hpp>
#include <towline/storage/memory/pinned_ring.hpp>

namespace towline {
namespace {

/// Gathers a plan's source into `ring`, a chunk at a time, and passes each chunk to `drain`.
/// Returns false if `cancelled` turned true first.
bool gather_through_ring(const Plan& plan, const Memory& source, const Memory& ring,
                         const std::atomic<bool>& cancelled,
                         const std::function<Marks(const Plan& scatter)>& drain) {
  Plan::Cursor cursor(plan);
  CopyQueue queue;
  const auto gather = [&](Region slot) {
    Chunk chunk(cursor, slot);
    return FilledSlot{std::move(chunk.scatter), queue.copy(chunk.gather, source, ring)};
  };
  run_ring_pipeline([&] { return !cursor.done() && !cancelled; }, gather, drain);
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
  return gather_through_ring(ordered, source, ring, cancelled, [&](const Plan& scatter) {
    return queue.copy(scatter, ring, destination);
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
  gather_through_ring(plan, memory, ring, false, [&](const Plan& scatter) {
    Memory::Locator(ring).each_part({scatter.runs().front().source, scatter.nbytes()}, visit);
    return Marks();
  });
}

}  // namespace towline
