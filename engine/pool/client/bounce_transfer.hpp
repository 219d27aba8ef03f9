#pragma once

#include <towline/engine/pool/client/share_locator.hpp>
#include <towline/engine/pool/options.hpp>

// Transfers through windows (see requests.hpp), which reach a share whether or not it is in memory.
// They wait, and heed the thread's InterruptScope.

namespace towline::pooling {

/// The part of a plan that lies in one extent, in the version's offsets.
struct ExtentPart {
  uint64_t extent;
  Plan plan;
};

/// Reads parts that no share in memory could give, from wherever they are now. It does not try the
/// `unreachable` addresses before a search has found them again. If it finds no share at all, it
/// throws `why`.
void read_through_bounce_buffers(PeerCache& peers, ShareLocator locator,
                                 std::vector<ExtentPart> parts, const Memory& into,
                                 const ReadOptions& options,
                                 const std::set<std::string>& unreachable, Status why);

/// Writes to a draft's share that is on disk only. The plan's destination is in the share's
/// offsets.
void write_through_bounce_buffers(const Peer& node, const VersionRecord& record, Arc arc,
                                  const PlannedTransfer& write);

}  // namespace towline::pooling
