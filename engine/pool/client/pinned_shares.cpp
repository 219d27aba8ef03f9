#include <towline/engine/pool/client/pinned_shares.hpp>

namespace towline::pooling {

std::optional<PinnedRead> find_pinned_shares(PeerCache& peers, const ExtentMap& extent_map,
                                             const Plan& plan) {
  const VersionRecord& record = extent_map.record();
  const auto grant_of = [&](uint32_t share) { return record.grant(record.shares[share].arc); };
  std::map<uint32_t, std::pair<Peer, Plan>> by_share;
  for (uint32_t share = 0; share < record.shares.size(); ++share) {
    const std::optional<Peer> node = peers.find(record.shares[share].address);
    if (node && node->find_pinned(grant_of(share), {})) by_share.try_emplace(share, *node, Plan());
  }
  if (by_share.empty()) return std::nullopt;
  for (const auto& [extent, part] : plan.split(Plan::Side::kSource, record.extent_size)) {
    const auto replicas = extent_map.replicas_of(extent);
    const auto mapped = std::ranges::find_if(
        replicas, [&](ExtentMap::Replica each) { return by_share.contains(each.share); });
    if (mapped == replicas.end()) return std::nullopt;
    add_in_slot(by_share.at(mapped->share).second, part, Plan::Side::kSource, record, extent,
                mapped->slot);
  }
  Plan joined;
  std::vector<Span> spans;
  uint64_t start = 0;
  for (const auto& [share, part] : by_share) {
    const std::optional<PinnedRead> read = part.first.find_pinned(grant_of(share), part.second);
    if (!read) return std::nullopt;
    for (Run run : read->plan.runs()) {
      run.source += start;
      joined.add(run);
    }
    spans.insert(spans.end(), read->source.spans().begin(), read->source.spans().end());
    start += read->source.size();
  }
  by_share.begin()->second.first.count_pinned_read(joined.nbytes());
  return PinnedRead{std::move(joined), Memory(std::move(spans))};
}

}  // namespace towline::pooling
