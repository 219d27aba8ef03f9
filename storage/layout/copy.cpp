#include <mutex>
#include <utility>

#include <towline/common/parallel.hpp>
#include <towline/storage/layout/chunk.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/storage/layout/copy_queue.hpp>
#include <towline/storage/layout/ring_pipeline.hpp>
#include <towline/storage/layout/transpose.hpp>
#include <towline/storage/memory/pinned_ring.hpp>

namespace towline {
namespace {

/// A place in a plan, from which several threads take chunks.
struct SharedCursor {
  Plan::Cursor cursor;
  std::mutex mutex = {};
};

/// Gathers chunks of a plan's source into `ring`, and passes each to `drain`, until none is left
/// or `stops` returns true.
void gather_through_ring(SharedCursor& shared, const Memory& source, const Memory& ring,
                         const std::function<bool()>& stops,
                         const std::function<Marks(const Plan& scatter)>& drain) {
  CopyQueue queue;
  const auto gather = [&](Region slot) -> std::optional<FilledSlot> {
    std::unique_lock lock(shared.mutex);
    if (shared.cursor.done() || stops()) return std::nullopt;
    Chunk chunk(shared.cursor, slot);
    lock.unlock();
    return FilledSlot{std::move(chunk.scatter), queue.copy(chunk.gather, source, ring)};
  };
  run_ring_pipeline(gather, drain);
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
  if (CopyQueue::is_direct(source, destination)) {
    await(CopyQueue().copy(plan, source, destination));
    return true;
  }
  Device& device = *(source.on_device() ? source : destination).devices().front();
  const Plan ordered =
      in_order_of(source.on_device() ? Plan::Side::kDestination : Plan::Side::kSource, plan);
  SharedCursor shared{Plan::Cursor(ordered)};
  // One core copies at a fraction of a bus's rate, so each of several runs a ring of its own.
  run_in_parallel(threads_to_copy(plan.nbytes()), [&](const std::atomic<bool>& failed) {
    const Memory ring = borrow_ring(device);
    CopyQueue queue;
    gather_through_ring(
        shared, source, ring, [&] { return failed || cancelled; },
        [&](const Plan& scatter) { return queue.copy(scatter, ring, destination); });
  });
  return shared.cursor.done();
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
  SharedCursor shared{Plan::Cursor(plan)};
  gather_through_ring(
      shared, memory, ring, [] { return false; },
      [&](const Plan& scatter) {
        Memory::Locator(ring).each_part({scatter.runs().front().source, scatter.nbytes()}, visit);
        return Marks();
      });
}

}  // namespace towline
