#pragma once

#include <towline/engine/pool/node.hpp>

namespace towline {

/// Serves HTTP for a node, on its own thread. `/metrics` is in Prometheus's text format, and
/// `/health` answers 200, or 503 with the reason. Requests need no token.
class NodeMonitor {
 public:
  /// Listens at once on "HOST:PORT", or throws. `node` must outlive it.
  NodeMonitor(const PoolNode& node, std::string_view listen);
  NodeMonitor(const NodeMonitor&) = delete;
  NodeMonitor& operator=(const NodeMonitor&) = delete;

  const std::string& address() const;

 private:
  class MonitorState;

  std::shared_ptr<MonitorState> state_;
};

}  // namespace towline
