#pragma once

#include <towline/engine/pool/node.hpp>

namespace towline {

/// Answers HTTP for a node, on a thread of its own: `/metrics` in Prometheus's text format, and
/// `/health` with 200 or else 503 and the reason. It asks for no token.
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
