#pragma once

#include <atomic>

#include <towline/transport/stats.hpp>

namespace towline {

/// What AgentStats is a snapshot of. Any thread may count.
using Counters = BasicStats<std::atomic<uint64_t>>;

}  // namespace towline
