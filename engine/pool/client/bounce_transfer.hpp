#pragma once

#include <towline/engine/pool/client/share_locator.hpp>
#include <towline/engine/pool/options.hpp>

// These functions are the client's side of bounce buffers (see requests.hpp), which reach a share
// whether or not it is in memory. Fetcher reads with them on its job threads, and `write_draft`
// writes on the publisher's thread. They wait, and heed the thread's InterruptScope.

namespace towline::pooling {

/// Holds the part of a plan that lies in one extent, in the version's offsets.
struct ExtentPart {
  uint64_t extent;
  Plan plan;
};

/// Reads parts that no share in memory could give, from wherever they are now. It does not try the
/// `unreachable` addresses until a search has found them again. If parts are left when the search
/// gives up, it throws the latest failure, or `why` if there was none.
void read_through_bounce_buffers(PeerCache& peers, ShareLocator locator,
                                 std::vector<ExtentPart> parts, const Memory& into,
                                 const ReadOptions& options,
                                 const std::set<std::string>& unreachable, Status why);

/// Writes to a draft's share that is on disk only. The plan's destination is in the share's
/// offsets.
void write_through_bounce_buffers(const Peer& node, const VersionRecord& record, Arc arc,
                                  const PlannedTransfer& write);

}  // namespace towline::pooling
