#pragma once

#include <towline/engine/base/peer_cache.hpp>
#include <towline/engine/pool/protocol/extent_map.hpp>

// A sealed share never changes, so a GPU can copy from a mapping of it with no word from its node.
// `Fetcher::fetch` calls this on the reader's thread. It never waits.

namespace towline::pooling {

/// Returns `plan`, which reads from a version, as a copy from pinned mappings of the shares on this
/// host, and counts it as read. Returns nothing unless earlier reads have pinned all that it needs.
std::optional<PinnedRead> find_pinned_shares(PeerCache& peers, const ExtentMap& extent_map,
                                             const Plan& plan);

}  // namespace towline::pooling
