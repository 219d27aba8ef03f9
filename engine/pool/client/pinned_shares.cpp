#include <towline/engine/pool/client/pinned_shares.hpp>

namespace towline::pooling {

std::optional<PinnedRead> pin_shares(PeerCache& peers, const ExtentMap& extent_map,
                                     const Plan& plan, Device& device) {
  const VersionRecord& record = extent_map.record();
  const auto pin = [&](uint32_t share, Plan part) -> std::optional<PinnedRead> {
    const std::optional<Peer> node = peers.find(record.shares[share].address);
    if (!node) return std::nullopt;
    return node->pin_for_reading(record.grant(record.shares[share].arc), std::move(part), device);
  };
  std::map<uint32_t, Plan> by_share;
  for (uint32_t share = 0; share < record.shares.size(); ++share) {
    if (pin(share, {})) by_share[share];
  }
  if (by_share.empty()) return std::nullopt;
  for (const auto& [extent, part] : plan.split(Plan::Side::kSource, record.extent_size)) {
    const auto replicas = extent_map.replicas_of(extent);
    const auto mapped = std::ranges::find_if(
        replicas, [&](ExtentMap::Replica each) { return by_share.contains(each.share); });
    if (mapped == replicas.end()) return std::nullopt;
    add_in_slot(by_share[mapped->share], part, Plan::Side::kSource, record, extent, mapped->slot);
  }
  Plan joined;
  std::vector<Span> spans;
  uint64_t start = 0;
  for (auto& [share, part] : by_share) {
    const std::optional<PinnedRead> read = pin(share, std::move(part));
    if (!read) return std::nullopt;
    for (Run run : read->plan.runs()) {
      run.source += start;
      joined.add(run);
    }
    spans.insert(spans.end(), read->source.spans().begin(), read->source.spans().end());
    start += read->source.size();
  }
  return PinnedRead{std::move(joined), Memory(std::move(spans))};
}

}  // namespace towline::pooling
