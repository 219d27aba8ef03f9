#include <towline/common/units.hpp>
#include <towline/storage/memory/checksum.hpp>
#include <towline/transport/control/audit.hpp>

namespace towline {
namespace {

// Small enough that the two sides sum at the same time, and that a revoke is not kept waiting.
constexpr uint64_t kPartBytes = 16 * kMiB;
constexpr size_t kPartRegions = 16'384;

}  // namespace

std::string next_audit(Walker& walker, GrantId grant) {
  Checksum sum;
  std::vector<Region> regions;
  for (uint64_t room = kPartBytes; !walker.done() && room > 0 && regions.size() < kPartRegions;) {
    const auto [local, remote] = walker.step();
    const uint64_t size = std::min(local.size(), room);
    sum.add(local.first(size));
    append_region(regions, {remote, size});
    walker.advance(size);
    room -= size;
  }
  Encoder out;
  out.put(grant).put(sum.value());
  for (const Region& region : regions) out.put(region);
  return out.take();
}

void check_audit(Decoder request, const Memory& granted) {
  const auto expected = request.get<uint64_t>();
  Checksum sum;
  Memory::Locator locator(granted);
  uint64_t total = 0;
  std::optional<uint64_t> first;
  while (!request.empty()) {
    const auto region = request.get<Region>();
    if (!granted.holds(region) || region.size > kPartBytes - total) {
      throw FormatError("the checksum covers bytes outside the grant, or too many");
    }
    first = first.value_or(region.start);
    total += region.size;
    locator.each_part(region, [&](std::span<std::byte> bytes) { sum.add(bytes); });
  }
  if (sum.value() != expected) {
    throw ChecksumError("the two sides' checksums differ, within the ", format_bytes(total),
                        " moved from offset ", first.value_or(0),
                        " on (the path damaged them, or they changed meanwhile)");
  }
}

}  // namespace towline
