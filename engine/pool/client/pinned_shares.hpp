#pragma once

#include <towline/engine/base/peer_cache.hpp>
#include <towline/engine/pool/protocol/extent_map.hpp>

// A sealed share never changes, so a GPU can copy from a mapping of it with no word from its node.
// `Fetcher::fetch` calls this on the reader's thread. It waits for no node, but may pin memory.

namespace towline::pooling {

/// Returns `plan`, which reads from a version, as a copy from pinned mappings of the shares on this
/// host. Returns nothing unless this process has read from such shares before, they hold all that
/// the plan needs, and `device` can pin them.
std::optional<PinnedRead> pin_shares(PeerCache& peers, const ExtentMap& extent_map,
                                     const Plan& plan, Device& device);

}  // namespace towline::pooling
