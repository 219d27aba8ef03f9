#pragma once

#include <towline/engine/pool/node.hpp>

namespace towline::pooling {

/// Returns the node's metrics in Prometheus's text format, version 0.0.4. NodeMonitor calls it on
/// its own thread for each request to /metrics.
std::string format_metrics(const PoolNode& node);

}  // namespace towline::pooling
