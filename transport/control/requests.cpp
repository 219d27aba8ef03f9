#include <towline/common/units.hpp>
#include <towline/storage/layout/chunk.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/storage/memory/checksum.hpp>
#include <towline/storage/memory/pinned_ring.hpp>
#include <towline/transport/control/requests.hpp>

namespace towline {
namespace {

// A part is small enough that the two sides sum at the same time, and that a revoke is not kept
// waiting.
constexpr uint64_t kPartBytes = 16 * kMiB;
constexpr size_t kPartRegions = 16'384;

uint64_t sum_of(const Memory& memory, std::span<const Region> regions) {
  Checksum sum;
  read_on_host(memory, regions, [&](std::span<const std::byte> bytes) { sum.add(bytes); });
  return sum.value();
}

Plan bounded_plan(std::span<const Run> runs, uint64_t most_bytes) {
  Plan plan;
  for (const Run& run : runs) {
    const uint64_t room = most_bytes - plan.nbytes();
    if (runs.size() > Chunk::kMaxRuns || run.size == 0 || run.count > room / run.size) {
      throw FormatError("a chunk has at most ", Chunk::kMaxRuns, " runs and ",
                        format_bytes(most_bytes));
    }
    plan.add(run);
  }
  return plan;
}

/// Throws unless the lease allows the grant's side of `plan`.
void check_granted(const Plan& plan, const TargetLease& lease, bool reads) {
  if (!reads && !lease.writable) throw AccessError("the grant is read-only");
  const uint64_t size = lease.memory.size();
  if (!plan.fits(reads ? size : UINT64_MAX, reads ? UINT64_MAX : size)) {
    throw AccessError("a chunk lies outside the grant");
  }
  Footprint::GapChecker footprint(lease.footprint.get());
  for (const Run& run : plan.runs()) {
    if (!footprint.holds({reads ? run.source : run.destination, run.size}, run.count,
                         reads ? run.source_stride : run.destination_stride)) {
      throw AccessError("a chunk lies outside the grant's elements");
    }
  }
}

}  // namespace

ChecksumRequest ChecksumRequest::for_next_part(SegmentCursor& cursor, const Batch& batch) {
  std::vector<Region> here;
  std::vector<Region> regions;
  for (uint64_t room = kPartBytes;
       !cursor.done() && room > 0 && std::max(here.size(), regions.size()) < kPartRegions;) {
    const auto [local, remote, most] = cursor.offsets();
    const uint64_t size = std::min(most, room);
    append_region(here, {local, size});
    append_region(regions, {remote, size});
    cursor.advance(size);
    room -= size;
  }
  return {batch.grant, sum_of(batch.local, here), std::move(regions)};
}

void ChecksumRequest::verify(const TargetLease& lease) const {
  uint64_t total = 0;
  Footprint::GapChecker footprint(lease.footprint.get());
  for (const Region& region : regions) {
    if (!lease.memory.holds(region) || !footprint.holds(region) ||
        region.size > kPartBytes - total) {
      throw FormatError("the checksum covers bytes outside the grant, or too many");
    }
    total += region.size;
  }
  if (sum_of(lease.memory, regions) != sum) {
    throw ChecksumError("the two sides' checksums differ, within the ", format_bytes(total),
                        " moved from offset ", regions.empty() ? 0 : regions.front().start,
                        " on (the path damaged them, or they changed meanwhile)");
  }
}

StageRequest StageRequest::decode_bounded(std::string_view body) {
  constexpr size_t kLongest = sizeof grant + sizeof direction + (Chunk::kMaxRuns + 1) * sizeof(Run);
  return decode<StageRequest>(body.substr(0, kLongest));
}

Plan StageRequest::to_plan() const {
  if (direction > Direction::kWrite) throw FormatError("a chunk is read or written");
  return bounded_plan(runs, kChunkBytes);
}

void StageRequest::check(const Plan& plan, const TargetLease& lease,
                         const TargetLease* ring) const {
  const bool reads = direction == Direction::kRead;
  if (ring == nullptr || !lease.may_be_staged()) {
    throw AccessError("a chunk needs a ring, and a grant that is on a GPU or has gaps");
  }
  check_granted(plan, lease, reads);
  const uint64_t size = ring->memory.size();
  if (!plan.fits(reads ? UINT64_MAX : size, reads ? size : UINT64_MAX)) {
    throw AccessError("a chunk lies outside the ring");
  }
}

Plan FetchWriteRequest::to_plan(const TargetLease& lease) const {
  Plan plan = bounded_plan(runs, kMaxBytes);
  check_granted(plan, lease, false);
  return plan;
}

}  // namespace towline
