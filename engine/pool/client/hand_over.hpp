#pragma once

#include <set>

#include <towline/engine/base/peer_cache.hpp>
#include <towline/engine/pool/options.hpp>
#include <towline/engine/pool/protocol/extent_map.hpp>

// A publisher whose tensors are on a GPU hands shares over to the nodes of its own host, so that no
// CPU copies a byte. `Pool::publish` calls this on its caller's thread, and it blocks.

namespace towline::pooling {

/// Has the GPU copy each such share of a draft into a new memory file, seals the file, and gives it
/// to the node in place of the memory that it reserved. `plan` goes from the offsets of `from` to
/// the version's, and must cover all of its tensors.
///
/// Returns the indices of the shares that were handed over. The others must still be written.
std::set<uint32_t> hand_over_shares(PeerCache& peers, const ExtentMap& extent_map, const Plan& plan,
                                    const Memory& from, const PublishOptions& options);

}  // namespace towline::pooling
