#pragma once

#include <towline/engine/pool/node.hpp>

namespace towline::pooling {

/// In Prometheus's text format, version 0.0.4.
std::string format_metrics(const PoolNode& node);

}  // namespace towline::pooling
