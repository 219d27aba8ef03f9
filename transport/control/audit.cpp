#include <towline/common/units.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/storage/memory/checksum.hpp>
#include <towline/transport/control/audit.hpp>

namespace towline {
namespace {

// Small enough that the two sides sum at the same time, and that a revoke is not kept waiting.
constexpr uint64_t kPartBytes = 16 * kMiB;
constexpr size_t kPartRegions = 16'384;

uint64_t sum_of(const Memory& memory, std::span<const Region> regions) {
  Checksum sum;
  read_on_host(memory, regions, [&](std::span<const std::byte> bytes) { sum.add(bytes); });
  return sum.value();
}

}  // namespace

std::string next_audit(SegmentCursor& walker, const Batch& batch) {
  std::vector<Region> here;
  std::vector<Region> regions;
  for (uint64_t room = kPartBytes;
       !walker.done() && room > 0 && std::max(here.size(), regions.size()) < kPartRegions;) {
    const auto [local, remote, most] = walker.offsets();
    const uint64_t size = std::min(most, room);
    append_region(here, {local, size});
    append_region(regions, {remote, size});
    walker.advance(size);
    room -= size;
  }
  Encoder out;
  out.put(batch.grant).put(sum_of(batch.local, here));
  for (const Region& region : regions) out.put(region);
  return out.take();
}

void check_audit(Decoder request, const TargetLease& loan) {
  const auto expected = request.get<uint64_t>();
  std::vector<Region> regions;
  uint64_t total = 0;
  Footprint::Checker footprint(loan.footprint.get());
  while (!request.empty()) {
    const auto region = request.get<Region>();
    if (!loan.memory.holds(region) || !footprint.holds(region) ||
        region.size > kPartBytes - total) {
      throw FormatError("the checksum covers bytes outside the grant, or too many");
    }
    total += region.size;
    regions.push_back(region);
  }
  if (sum_of(loan.memory, regions) != expected) {
    throw ChecksumError("the two sides' checksums differ, within the ", format_bytes(total),
                        " moved from offset ", regions.empty() ? 0 : regions.front().start,
                        " on (the path damaged them, or they changed meanwhile)");
  }
}

}  // namespace towline
