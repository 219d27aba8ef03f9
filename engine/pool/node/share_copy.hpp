#pragma once

#include <towline/engine/pool/node/evictor.hpp>

namespace towline::pooling {

/// Carries out a CopyShareRequest: it reads an arc from the shares of `sources`, and adds it to the
/// node's shares. A copy of a durable version goes to disk. Unless the copy is urgent, it leaves
/// most of the time to readers and publishers while the pool has any. NodeServer calls it on a job
/// thread. It waits, and heeds the thread's InterruptScope.
void copy_share(NodeContext& node, Evictor& evictor, const VersionRecord& sources,
                const CopySpec& spec);

}  // namespace towline::pooling
