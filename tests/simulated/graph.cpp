#include "simulated/graph.hpp"

#include <towline/common/error.hpp>

namespace towline::test {

std::shared_ptr<Graph> Graph::capture(HostStream& stream) {
  auto graph = std::make_shared<Graph>();
  graph->origin_ = &stream;
  graph->join(stream, {});
  return graph;
}

void Graph::end() {
  for (HostStream* stream : std::exchange(streams_, {})) stream->graph = nullptr;
  Frontier joined = frontier(*origin_);
  for (size_t node = nodes_.size(); node-- > 0;) {
    if (!joined.contains(node)) throw InvalidArgumentError("the capture has unjoined work");
    joined.insert(nodes_[node].after.begin(), nodes_[node].after.end());
  }
}

void Graph::replay(HostStream& stream) const {
  const auto start = stream.mark();
  Marks ends;
  for (const GraphNode& node : nodes_) {
    HostStream own(dynamic_cast<HostDevice&>(stream.device()));
    own.wait(*start);
    for (const size_t earlier : node.after) own.wait(*ends[earlier]);
    own.launch(node.work);
    ends.push_back(own.mark());
  }
  for (const auto& end : ends) stream.wait(*end);
}

void Graph::add(HostStream& stream, std::function<void()> work) {
  nodes_.push_back({std::move(work), std::exchange(frontiers_[&stream], {nodes_.size()})});
}

Graph::Frontier Graph::frontier(const HostStream& stream) const { return frontiers_.at(&stream); }

void Graph::join(HostStream& stream, const Frontier& awaited) {
  if (!stream.graph) streams_.push_back(&stream);
  stream.graph = shared_from_this();
  frontiers_[&stream].insert(awaited.begin(), awaited.end());
}

}  // namespace towline::test
