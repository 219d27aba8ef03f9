#pragma once

#include <map>
#include <optional>
#include <set>

#include "simulated/host_device.hpp"

namespace towline::test {

/// The work that some HostStreams were given during a capture, and its order. As in CUDA, a stream
/// joins the capture by waiting for one that is in it, and must be waited for in turn before the
/// capture ends. One thread at a time may use a graph, and HostStream records into it.
class Graph : public std::enable_shared_from_this<Graph> {
 public:
  /// A point in a captured stream, given by the nodes that lead up to it.
  using Frontier = std::set<size_t>;

  /// Makes `stream` record its work from now on.
  static std::shared_ptr<Graph> capture(HostStream& stream);

  /// Ends the capture on all of its streams. Throws if some work does not lead to the first one.
  void end();

  /// Queues the work after what `stream` has now, and ahead of its later work. Nodes that the
  /// capture did not order run at the same time.
  void replay(HostStream& stream) const;

  uint64_t id() const { return id_; }
  void add(HostStream& stream, std::function<void()> work);
  Frontier frontier(const HostStream& stream) const;
  void join(HostStream& stream, const Frontier& awaited);

 private:
  struct GraphNode {
    std::function<void()> work;
    Frontier after;
  };

  static inline std::atomic<uint64_t> made = 0;
  const uint64_t id_ = ++made;
  HostStream* origin_ = nullptr;
  std::vector<GraphNode> nodes_;
  std::map<const HostStream*, Frontier> frontiers_;
  std::vector<HostStream*> streams_;
};

}  // namespace towline::test
