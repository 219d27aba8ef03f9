#pragma once

#include <atomic>

#include <towline/transport/stats.hpp>

namespace towline {

/// An agent's live counters, of which `AgentStats` is a snapshot. `Runtime` owns them, and the
/// initiator, the target and the backends add to them from any thread.
using Counters = BasicStats<std::atomic<uint64_t>>;

}  // namespace towline
